"""Fill a new run's model with the weights that it starts from."""

import logging

from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.modeling import ResNet

from ..catalog import TrainingStatistics
from ..graph.vocabulary import KINDS, Vocabulary
from ..io.builtin import datasets_root, find_file
from ..io.formats.glove import read_word_vectors
from ..modeling import SceneGraphRCNN
from ..modeling.backbones.vit import ViTBackbone
from ..modeling.label_embeddings import ClassEmbedding
from ..modeling.relation_stage import relation_backbone_config
from ..saved.checkpoint_file import is_timm_name, load_timm_resnet
from ..saved.model import SavedModel, configured_weights
from ..utils.errors import InputError, abbreviate, located
from .weights import (
    RELATION_PARTS,
    NameTransfer,
    State,
    check_resnet_depths,
    check_shapes,
    copy_tensors,
    has_prefix,
    ids_among,
    misshaped_keys,
    name_parts,
    needed_tensors,
    self_filling_keys,
    sparse_keys,
    without,
)

logger = logging.getLogger(__name__)

_BACKBONES = ("backbone.", "relation_backbone.")
_GLOVE_URL = "https://nlp.stanford.edu/data/glove.6B.zip"


def initialize(model: SceneGraphRCNN, cfg: CfgNode) -> None:
    """Give a new run's model its starting weights, from MODEL.WEIGHTS and the relation backbone's.

    Heads that the weights lack, or have in another size, stay fresh. Where the weights have other
    names than the model, those of the shared names are kept.
    """
    vocabulary = model.vocabulary
    assert vocabulary is not None
    saved = configured_weights(cfg)
    saved_names = saved.vocabulary if saved else Vocabulary()
    state = _starting_state(model, saved, cfg)
    if saved_names != vocabulary:  # a prior describes its own names and training set
        state = without(state, sparse_keys(model))
    transfer = NameTransfer(cfg, saved_names, vocabulary)
    renamed = {key: state.pop(key) for key in transfer.axes if key in state}
    needed = needed_tensors(model)
    for key in misshaped_keys(state, needed):
        del state[key]
    fresh = [key for key in needed if key not in state]
    _check_frozen_parts(model, fresh)

    copy_tensors(model, state)
    _fill_word_vectors(model, vocabulary, fresh, cfg.MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS)
    statistics = TrainingStatistics(cfg, vocabulary)
    if cfg.MODEL.RELATION_ON and cfg.DATASETS.TRAIN:
        statistics.count_predicates()
    model.set_vocabulary(vocabulary, statistics)
    # A table that is not learned describes its own names and training set, so it is not carried.
    filled = self_filling_keys(model)
    carried = [k for k in renamed if k not in filled and transfer.copy(k, renamed[k], needed[k])]
    if carried:
        logger.info(f"Kept the pretrained weights of {_shared_names(saved_names, vocabulary)}.")
    fresh = [key for key in fresh if key not in carried]
    if fresh:
        logger.info(f"These parts start fresh: {name_parts(fresh, needed)}.")


def _starting_state(model: SceneGraphRCNN, saved: SavedModel | None, cfg: CfgNode) -> State:
    """Collect the starting tensors under the model's keys, and check that the backbones fit."""
    weights = cfg.MODEL.WEIGHTS
    needed = needed_tensors(model)
    state: State = {}
    if saved is not None:
        state = _saved_state(model, saved, needed)
    elif weights:
        part = "relation_backbone" if model.backbone is None else "backbone"
        state = _timm_state(model, part, weights, cfg)
    if model.relation_backbone is not None and not has_prefix(state, "relation_backbone."):
        if isinstance(model.relation_backbone, ViTBackbone):  # it is built with its weights
            state |= model.relation_backbone.state_dict(prefix="relation_backbone.")
        elif name := cfg.MODEL.RELATION_BACKBONE.WEIGHTS:
            state |= _timm_state(model, "relation_backbone", name, cfg)
        else:
            state |= _backbone_copy(state, needed, has_detector_backbone=model.backbone is not None)
    state = _box_head_copies(model, state, needed) | state

    with located(weights or cfg.MODEL.RELATION_BACKBONE.WEIGHTS):
        if weights and not state.keys() & (needed.keys() | sparse_keys(model)):
            raise InputError(f"none of its tensors belongs to this model: {abbreviate(state, 3)}")
        misshaped = [key for key in misshaped_keys(state, needed) if key.startswith(_BACKBONES)]
        check_shapes(misshaped, state, needed)
        check_resnet_depths(model, state, needed)
    return state


def _box_head_copies(model: SceneGraphRCNN, state: State, needed: State) -> State:
    """Return the detector's box head under the keys of the layers that start as its copies."""
    head = model.roi_heads.relation_head
    source = "roi_heads.box_head."
    box_head = {key.removeprefix(source): x for key, x in state.items() if key.startswith(source)}
    copies = {
        f"roi_heads.relation_head.predictor.{part}.{key}": tensor
        for part in (head.predictor.starts_as_box_head if head else ())
        for key, tensor in box_head.items()
    }
    fits = copies.keys() <= needed.keys() and not misshaped_keys(copies, needed)
    return copies if fits else {}


def _saved_state(model: SceneGraphRCNN, saved: SavedModel, needed: State) -> State:
    if model.freeze_detector and not saved.vocabulary.objects:
        logger.info(
            f"{saved.path} has no class names: its classes are taken to be the data's, in order."
        )
    if not saved.checkpoint.get("matching_heuristics"):
        return dict(saved.tensors)
    # An ImageNet backbone has keys of its own, which must match only one of the model's backbones.
    if model.backbone is not None:
        needed = {k: v for k, v in needed.items() if not k.startswith("relation_backbone.")}
    is_caffe2 = saved.checkpoint.get("__author__") == "Caffe2"
    return align_and_update_state_dicts(needed, dict(saved.tensors), c2_conversion=is_caffe2)


def _timm_state(model: SceneGraphRCNN, part: str, name: str, cfg: CfgNode) -> State:
    """Return a timm ResNet's tensors under the keys of "backbone" or "relation_backbone"."""
    if not is_timm_name(name):
        raise InputError(f'{name}: expected a name like "timm/resnet18.a1_in1k", or its folder')
    resnets = [
        key
        for key, module in model.named_modules()
        if key.partition(".")[0] == part and isinstance(module, ResNet)
    ]
    if not resnets:
        raise InputError(f"{name} is for a ResNet backbone, and this model has none")
    backbone_cfg = cfg if part == "backbone" else relation_backbone_config(cfg)
    has_res5_head = part == "backbone" and hasattr(model.roi_heads, "res5")
    state = {}
    for key, tensor in load_timm_resnet(name, backbone_cfg).items():
        owner = "roi_heads" if has_res5_head and key.startswith("res5.") else resnets[0]
        state[f"{owner}.{key}"] = tensor
    return state


def _backbone_copy(state: State, needed: State, has_detector_backbone: bool) -> State:
    """Return the detector's backbone under the relation backbone's keys, if the two are alike."""
    copy = {f"relation_{key}": v for key, v in state.items() if key.startswith("backbone.")}
    convolutions = [k for k in needed if k.startswith("relation_backbone.") and ".conv" in k]
    missing = [key for key in convolutions if key not in copy and key.endswith("weight")]
    differs = missing or misshaped_keys(copy, needed)
    if not copy or (has_detector_backbone and differs):
        return {}
    logger.info("The relation backbone starts as a copy of the detector's.")
    return copy


def _check_frozen_parts(model: SceneGraphRCNN, fresh: list[str]) -> None:
    """Raise if part of a frozen detector would stay random, and warn of any other such part."""
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    random = [key for key in fresh if key in frozen]
    in_detector = [key for key in random if not key.startswith(RELATION_PARTS)]
    keys = needed_tensors(model)
    if model.freeze_detector and in_detector:
        raise InputError(
            f"the detector is frozen, and MODEL.WEIGHTS has no {name_parts(in_detector, keys)} "
            "that fits; train it too, with MODEL.ROI_RELATION_HEAD.FREEZE_DETECTOR False"
        )
    if random:
        logger.warning(f"These parts are frozen at random values: {name_parts(random, keys)}.")


def _shared_names(saved: Vocabulary, model: Vocabulary) -> str:
    """Return text such as "12 of your 15 objects, 3 of your 8 predicates"."""
    counts = []
    for kind in KINDS:
        if len(ids := ids_among(saved, model, kind)):
            counts.append(f"{(ids >= 0).sum()} of your {len(ids)} {kind}")
    return ", ".join(counts)


def _fill_word_vectors(
    model: SceneGraphRCNN, vocabulary: Vocabulary, fresh: list[str], file: str
) -> None:
    """Start the class embeddings that no weights have filled from a GloVe file."""
    embeddings = [
        module
        for name, module in model.named_modules()
        if isinstance(module, ClassEmbedding) and f"{name}.weight" in fresh
    ]
    if not (file and embeddings):
        return
    path = find_file(file)
    if not path.exists():
        raise InputError(
            f"{file}: the word vectors that this model starts from are missing; unzip "
            f"{_GLOVE_URL} into {datasets_root() / 'glove'}, or set "
            'MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS to another file, or to "" for random ones'
        )
    names = {embedding: getattr(vocabulary, embedding.kind) for embedding in embeddings}
    words = {word for x in embeddings for row in x.words(names[x]) for word in row}
    vectors = read_word_vectors(path, words, embeddings[0].embedding_dim)
    unknown = dict.fromkeys(name for x in embeddings for name in x.fill_words(names[x], vectors))
    if unknown:
        logger.warning(f"{path} has no vector for {abbreviate(unknown)}; those start at random.")
