"""Our config keys. Importing this module registers every model part with Detectron2."""

import torch
from detectron2.config import CfgNode

from .. import modeling  # noqa: F401


def add_sgg_config(cfg: CfgNode) -> None:
    """Add sgg_d2's keys to a Detectron2 config. docs/config.md describes them."""
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"

    cfg.MODEL.ATTRIBUTE_ON = False
    cfg.MODEL.RELATION_ON = False
    # Treat boxes as the paper's code does: x2 and y2 are the last pixel inside, and so on.
    cfg.MODEL.LEGACY_BOX_ARITHMETIC = False
    _add_detector(cfg)
    _add_owl(cfg)
    _add_detection_filter(cfg)
    _add_relation_backbone(cfg)
    _add_attribute_head(cfg)
    _add_relation_head(cfg)

    # Outside detections: one file for each entry of DATASETS.TRAIN and DATASETS.TEST.
    cfg.DATASETS.DETECTION_FILES_TRAIN = ()
    cfg.DATASETS.DETECTION_FILES_TEST = ()
    # A file with one class's names on each line, for detections that call it by another.
    cfg.DATASETS.CLASS_ALIASES = ""
    # For OwlDetector: the share of the objects that have a box, where the labels are incomplete.
    cfg.DATASETS.LABEL_RATE = 0.5
    # "SGD" or "AdamW".
    cfg.SOLVER.OPTIMIZER = "SGD"
    # If not 0, a run sets SOLVER.MAX_ITER to this many epochs, from 300 to 60,000 iterations.
    cfg.SOLVER.EPOCHS = 0
    # A run deletes all but this many of its newest checkpoints. With 0 it keeps them all.
    cfg.SOLVER.CHECKPOINTS_KEPT = 0
    # Any of "sgdet", "sgcls", "predcls" and "forced".
    cfg.TEST.RELATION_MODES = ("sgdet",)
    # A protocol of docs/evaluation.md. With "", each test set's format picks it.
    cfg.TEST.PROTOCOL = ""
    # Divide each predicate's probability by its training frequency to this power.
    cfg.TEST.LOGIT_ADJUSTMENT = 0.0
    # 0 keeps every pair, whatever its score.
    cfg.TEST.TRIPLETS_PER_IMAGE = 100
    # In predcls and sgcls, rank as PE-Net's evaluator does: pairs that coincide get different
    # predicates.
    cfg.TEST.PAIR_NMS = False
    # Of the arithmetic in testing and predicting: "float32", "float16" or "bfloat16".
    cfg.TEST.PRECISION = "float32"
    # Images in a batch of each process. 0 means 1 on a CPU, and 8 on a GPU.
    cfg.TEST.IMS_PER_BATCH = 0
    _add_prepare(cfg)
    _add_validation(cfg)
    _add_predict(cfg)


def _add_validation(cfg: CfgNode) -> None:
    node = cfg.VALIDATION = CfgNode()
    # With a dataset, a run ends with the weights that scored best on it.
    node.DATASET = ""
    # Outside detections for that dataset, in sgdet.
    node.DETECTION_FILE = ""
    # Any key of a test's metrics.json, such as "mR@50". With "", the protocol's first metric.
    node.METRIC = ""
    # With "", the first of TEST.RELATION_MODES, and TEST.PROTOCOL.
    node.MODE = ""
    node.PROTOCOL = ""
    # The steps between two validations. With 0, a tenth of SOLVER.MAX_ITER.
    node.PERIOD = 0

    # These take effect after the last step, in this order, and are saved with the final weights.
    # Keep only these of an OpenPairTransformer's predicates. With [], all are kept.
    node.KEPT_PREDICATES = []
    # Calibrate an OpenPairTransformer's scores on CALIBRATION_SETS, or else on DATASET.
    node.CALIBRATE = False
    node.CALIBRATION_SETS = ()
    # The keys of PREDICT to choose on DATASET: THRESHOLD, ATTRIBUTE_THRESHOLD and BOX_THRESHOLD.
    node.THRESHOLDS = []
    # Write the precision and recall of `predict` on DATASET to summary.txt.
    node.SUMMARY = False


def _add_prepare(cfg: CfgNode) -> None:
    node = cfg.PREPARE = CfgNode()
    # Rewrite the datasets into OUTPUT_DIR/prepared before training, with no image on both sides.
    # The other keys need this.
    node.ENABLED = False
    # Without a VALIDATION.DATASET, hold out this share of the training set.
    node.HOLD_OUT = 0.0
    # The training sets that leave some objects of their classes unlabelled. A set that has hardly
    # any unrelated box, as in a list of triplets, counts as one of them.
    node.INCOMPLETE = ()
    # Files whose lines each have a new name and its old ones.
    node.CLASS_MERGES = ""
    node.PREDICATE_MERGES = ""
    node.ATTRIBUTE_MERGES = ""
    # With those: learn all common classes and predicates, but end with only the listed ones.
    node.LISTED_ONLY = False
    # With those: learn this many of the commonest attributes.
    node.MAX_ATTRIBUTES = 100
    # With those: a file whose lines each list predicates that can state one fact. "~" reverses one.
    node.EQUIVALENTS = ""
    # Repeat the training sets that have images until they make up this share of an epoch.
    node.IMAGE_SHARE = 0.0


def _add_predict(cfg: CfgNode) -> None:
    # What `sgg-d2 predict` does unless it is told otherwise.
    node = cfg.PREDICT = CfgNode()
    # Apply these settings in the model's forward pass. `predict` and `export` turn this on.
    node.ENABLED = False
    # The MODEL.DETECTOR.SOURCE of a model that has no detector, or in place of OwlDetector.
    node.DETECTOR = "facebook/detr-resnet-50"
    # The short side of the images that this detector sees. 0 is its own size.
    node.DETECTOR_SIZE = 0
    # The lowest score of that detector's boxes, unless the user sets a box threshold.
    # With 0, BOX_THRESHOLD is used.
    node.DETECTOR_THRESHOLD = 0.0
    node.BOX_THRESHOLD = 0.5
    node.THRESHOLD = 0.1
    # Takes its place on boxes that are given without scores, whose triplets score higher. With 0,
    # or if the user sets a threshold, it does not.
    node.THRESHOLD_GIVEN = 0.0
    node.TOP_K = 10
    # The lowest score of an attribute.
    node.ATTRIBUTE_THRESHOLD = 0.0
    # Takes the place of MODEL.ROI_ATTRIBUTE_HEAD.MIN_DESCRIBED.
    node.MIN_DESCRIBED = 0.0
    # Predicates which say that the subject, or the object, rests on or is held by the other. Of the
    # triplets that give one thing a support, only the best is shown.
    node.SUBJECT_IS_SUPPORTED = []
    node.OBJECT_IS_SUPPORTED = []


def _add_detector(cfg: CfgNode) -> None:
    node = cfg.MODEL.DETECTOR = CfgNode()
    # An entry of DETECTOR_REGISTRY. With "", boxes come from the ROI heads or from the input.
    node.NAME = ""
    # Its pretrained model: a Hugging Face name or folder, a saved model or a Detectron2 config.
    node.SOURCE = ""
    # For a Detectron2 config: its weights, and KEY, VALUE, ... to change in it.
    node.WEIGHTS = ""
    node.OVERRIDES = []
    # What a zero-shot detector is to find, or the names of a Detectron2 config's classes.
    node.CLASSES = []
    # The short side of its images and the most boxes of an image. 0 is the detector's own value.
    node.SIZE = 0
    node.MAX_DETECTIONS = 0
    # The lowest score of a box. A negative value means the detector's own.
    node.SCORE_THRESH_TEST = -1.0


def _add_owl(cfg: CfgNode) -> None:
    # For build_owl_backbone and OwlDetector.
    node = cfg.MODEL.OWL = CfgNode()
    # A Hugging Face OWL-ViT, by name or as a folder, and the widths of its tokens and its names.
    node.NAME = "google/owlvit-base-patch32"
    node.DIM = 768
    node.TEXT_DIM = 512
    # Stretch images to a square, in place of padding them. That gives small objects more patches.
    node.STRETCH = False
    # "float32", "bfloat16", "int8", or "auto" for the fastest that the device has instructions for.
    node.PRECISION = "auto"
    # Of the class head's hidden layer.
    node.HIDDEN_DIM = 256
    node.DROPOUT = 0.3
    # New classes also learn from the upper and the lower half of each box.
    node.BOX_HALVES = False
    # The weight, for each image, of the L2 penalty on each class's corrections.
    node.PENALTY = 0.0
    # The class head learns at this multiple of SOLVER.BASE_LR.
    node.LR_FACTOR = 1.0
    # It detects the model's first classes, up to this number. With 0, it detects all.
    node.NUM_CLASSES = 0


def _add_detection_filter(cfg: CfgNode) -> None:
    node = cfg.MODEL.DETECTION_FILTER = CfgNode()
    # "per_class", as in Detectron2; "per_box", VinVL's; "class_agnostic"; or "tang".
    node.NAME = "per_class"
    # Go under MODEL.ROI_HEADS.SCORE_THRESH_TEST to reach this many.
    node.MIN_DETECTIONS = 0
    # Return the proposals' own boxes.
    node.IGNORE_REGRESSION = False
    # NMS on boxes a pixel wider and higher, as the paper's code ran it until June 2021.
    node.LEGACY_NMS = False


def _add_relation_backbone(cfg: CfgNode) -> None:
    # Any other key put here (RESNETS.DEPTH, FPN.OUT_CHANNELS, PIXEL_MEAN, ...) replaces the key of
    # that name under MODEL, for this backbone alone.
    node = cfg.MODEL.RELATION_BACKBONE = CfgNode(new_allowed=True)
    # An entry of BACKBONE_REGISTRY (decoupled), or "" to share MODEL.BACKBONE (coupled).
    node.NAME = ""
    node.FREEZE_AT = 2
    # A timm ResNet to start from, such as "timm/resnet18.a1_in1k", unless MODEL.WEIGHTS has
    # a relation backbone. With "", it starts as a copy of the detector's.
    node.WEIGHTS = ""
    # "RGB" or "BGR", if not INPUT.FORMAT.
    node.FORMAT = ""
    # The memory that a frozen ViT, or a build_cached_* backbone, may fill in training.
    node.CACHE_MB = 4096

    # For build_hf_vit_backbone.
    node.VIT = CfgNode()
    # A Hugging Face model, by name or as a folder.
    node.VIT.NAME = "facebook/dinov2-small"
    # A commit of its repository. With "", training takes the latest and records it here.
    node.VIT.REVISION = ""
    # Each image is squeezed to a square of this side.
    node.VIT.SIZE = 224
    # The ViT learns at this share of SOLVER.BASE_LR. With 0 it is frozen.
    node.VIT.LR_FACTOR = 0.0


def _add_attribute_head(cfg: CfgNode) -> None:
    node = cfg.MODEL.ROI_ATTRIBUTE_HEAD = CfgNode()
    # Not counting "none". The trainer sets it from the data.
    node.NUM_ATTRIBUTES = 0
    node.EMBED_DIM = 256
    node.FC_DIM = 512
    node.LOSS_WEIGHT = 0.5
    node.SCORE_THRESH_TEST = 0.0
    node.MAX_PER_IMAGE = 100
    node.MAX_PER_BOX = 16
    # For OpenPairTransformer: the lowest probability that people would give a box any attribute.
    node.MIN_DESCRIBED = 0.0
    # For OpenPairTransformer: a true box without attributes is a negative example, not unlabelled.
    node.COMPLETE_LABELS = False


def _add_relation_head(cfg: CfgNode) -> None:
    node = cfg.MODEL.ROI_RELATION_HEAD = CfgNode()
    # An entry of RELATION_PREDICTOR_REGISTRY.
    node.NAME = "RelDN"
    # Not counting "no relation". The trainer sets it from the data.
    node.NUM_PREDICATES = 0
    # The boxes that relations are learned on: "detector", "file", "truth"; "classified", which are
    # the true boxes with the detector's classes; or "both" the truth and a MODEL.DETECTOR's.
    node.TRAIN_BOXES = "detector"
    # False trains the model's detector and attribute head along with the relations.
    node.FREEZE_DETECTOR = True
    # Consider only pairs whose boxes overlap.
    node.OVERLAP_FILTER = False
    # "constrained" ranks each pair's best predicate, and "top2" its best two.
    node.RANKING = "constrained"
    # Add a trained table to the logits, which starts as the log of the frequency prior.
    node.USE_BIAS = False
    # One of the paper's .npy priors, in place of counting the training set.
    node.PRIOR_FILE = ""
    # Replace the detector's labels and scores with the head's own, in sgdet and sgcls.
    node.REFINE_LABELS = False
    # Take an object's vector from the detector's box head, and not from layers of the head's own.
    node.SHARE_BOX_FEATURES = False

    # The feature maps that boxes are pooled from, if not MODEL.ROI_HEADS.IN_FEATURES.
    node.IN_FEATURES = []
    node.POOLER_RESOLUTION = 7
    node.POOLER_SAMPLING_RATIO = 2
    node.FC_DIM = 1024

    # Training pairs per image, for predictors without a sampler of their own.
    node.BATCH_SIZE_PER_IMAGE = 512
    node.POSITIVE_FRACTION = 0.25
    # After sampling, add the true boxes as objects without pairs.
    node.APPEND_TRUE_BOXES = False
    # Weigh each predicate's loss by its training frequency to minus this power.
    node.LOSS_REWEIGHTING = 0.0
    _add_predictors(node)
    _add_tang_predictors(node)


def _add_tang_predictors(node: CfgNode) -> None:
    # For Transformer, VCTree and PENet.
    node.TANG = CfgNode()
    # The width of an object's context.
    node.TANG.DIM = 512
    node.TANG.EMBED_DIM = 200
    # Pool a union box from every feature map, and merge the results with a convolution.
    node.TANG.UNION_FROM_ALL_LEVELS = True
    # If not 0, Transformer and VCTree take a pair's vector to this width before they gate it.
    node.TANG.PRODUCT_DIM = 0

    node.TRANSFORMER = CfgNode()
    node.TRANSFORMER.OBJECT_LAYERS = 4
    node.TRANSFORMER.EDGE_LAYERS = 2
    node.TRANSFORMER.HEADS = 8
    # Of all heads together.
    node.TRANSFORMER.KEY_DIM = 512
    node.TRANSFORMER.VALUE_DIM = 512
    node.TRANSFORMER.INNER_DIM = 2048

    node.PENET = CfgNode()
    node.PENET.PROTOTYPE_DIM = 2048


def _add_predictors(node: CfgNode) -> None:
    node.IMP = CfgNode()
    # The width of the objects' and the pairs' states, here and below.
    node.IMP.DIM = 512
    node.IMP.STEPS = 2

    node.MSDN = CfgNode()
    node.MSDN.DIM = 1024
    node.MSDN.STEPS = 2
    # An object hears its "first" pair on each side, as in the paper's code, or the "mean" of all.
    node.MSDN.MESSAGE = "first"

    node.GRCNN = CfgNode()
    node.GRCNN.DIM = 1024
    node.GRCNN.FEATURE_STEPS = 2
    node.GRCNN.SCORE_STEPS = 2
    # How many pairs the relation proposal network keeps.
    node.GRCNN.PAIRS_TRAIN = 512
    node.GRCNN.PAIRS_TEST = 512

    node.MOTIFS = CfgNode()
    # Of the LSTMs.
    node.MOTIFS.DIM = 256
    node.MOTIFS.OBJECT_LAYERS = 0
    node.MOTIFS.EDGE_LAYERS = 2
    node.MOTIFS.EMBED_DIM = 100
    node.MOTIFS.POSITION_DIM = 128
    # Training keeps this many of an image's best boxes.
    node.MOTIFS.BOXES_TRAIN = 64
    # A GloVe text file that any head's class embeddings start from. With "", they are random.
    node.MOTIFS.WORD_VECTORS = ""

    node.PAIR_TRANSFORMER = CfgNode()
    node.PAIR_TRANSFORMER.DIM = 192
    node.PAIR_TRANSFORMER.LAYERS = 1
    node.PAIR_TRANSFORMER.DROPOUT = 0.1
    # Read each box's pixels. With False no relation backbone is built.
    node.PAIR_TRANSFORMER.APPEARANCE = True
    # A Hugging Face text model that embeds the classes' names. With "", each class is learned.
    node.PAIR_TRANSFORMER.TEXT_ENCODER = ""
    node.PAIR_TRANSFORMER.TEXT_DIM = 384
    # Pairs without a triplet that count as unrelated: "all", "subjects" or "classes".
    node.PAIR_TRANSFORMER.UNRELATED = "all"
    # In a set that is PREPARE.INCOMPLETE, only this share of those pairs counts.
    node.PAIR_TRANSFORMER.INCOMPLETE_SHARE = 1.0
    # For OpenPairTransformer: pairs that share a subject or an object compete for a predicate.
    node.PAIR_TRANSFORMER.COMPETITION = False

    node.RELDN = CfgNode()
    # The classification sample.
    node.RELDN.BATCH_SIZE_PER_IMAGE = 2048
    node.RELDN.POSITIVE_FRACTION = 0.25
    # At most this many positives, and as many negatives, on each side of the contrastive losses.
    node.RELDN.CONTRASTIVE_SAMPLES = 128
    node.RELDN.MARGIN = 0.2
    # Of the class-agnostic, entity-aware and predicate-aware contrastive losses.
    node.RELDN.LOSS_WEIGHTS = (1.0, 0.5, 0.1)
