"""A trainable class head on OWL-ViT's frozen tokens and boxes.

Shapes: T tokens of an image, G true boxes, C classes, D and E the widths of a token and of a name.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.structures.boxes import pairwise_intersection
from torch import Tensor, nn

from ...graph.renaming import plain_name
from ...graph.vocabulary import Vocabulary
from ...utils.errors import InputError
from ..backbones.owl import OWL_BACKBONE, TOKENS, embed_names, load_owl
from ..batching import Features, Inputs, Losses
from ..boxes import clip_boxes, iou_matrix
from ..postprocessing import distinct_boxes
from ..tracing import size_tensor
from .base import DETECTOR_REGISTRY, Detector

MATCH_IOU = 0.5
_SAME_OBJECT_IOU = 0.7  # a token that overlaps a true box this much has no other class
_LOWEST_SCORE = 0.01  # a call can lower its threshold to this
_TRAINING_SCORE = 0.2  # the lowest score of a box that relations are learned on
_TRAINED_TOKENS = 64  # of an image's other tokens, those that score highest; the rest score about 0
# Parameters are multiplied by these, so that one learning rate suits them and the relation head.
_QUERY_STEP = 0.02
_BIAS_STEP = 3.0
_HALVES_STEP = 3.0
_PENALTY_WEIGHTS = 1.0, 0.03, 0.1  # of a class's weights, query offset and bias


class _TokenEncoder(nn.Module):
    """Standardises (T, D) tokens by running statistics, and applies one hidden layer."""

    def __init__(self, dim: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(dim, affine=False, momentum=None)
        self.hidden = nn.Linear(dim, hidden_dim)
        self.dropout = dropout

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = _standardized(tokens, self.norm)
        is_learning = self.training and torch.is_grad_enabled()
        return F.gelu(self.hidden(F.dropout(tokens, self.dropout, is_learning)))


class _BoxHalves(nn.Module):
    """A linear classifier on the mean token under the upper and the lower half of each token's box.

    Similar classes often differ in one part, of which the token that has the box says little.
    """

    def __init__(self, num_classes: int, dim: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(dim, affine=False, momentum=None)
        self.weights = nn.Parameter(torch.zeros(num_classes, 2, dim))

    def forward(self, tokens: Features, rows: Any, is_untrained: Tensor) -> Tensor:
        """Return the (T, C) logits of an image's tokens, or of those at `rows`.

        Args:
            is_untrained: (C,) the classes that may begin to use this classifier. The others
                were learned without it, from more images than a user has, and it would overfit.
        """
        is_used = is_untrained | self.weights.flatten(start_dim=1).any(dim=1)
        middle = _standardized(tokens["middle"].float(), self.norm)
        x1, y1, x2, y2 = tokens["boxes"][rows].unbind(1)
        centre = (y1 + y2) / 2
        logits = []
        for (top, bottom), weights in zip(((y1, centre), (centre, y2)), self.weights.unbind(1)):
            half = Boxes(torch.stack([x1, top, x2, bottom], dim=1))
            coverage = pairwise_intersection(half, Boxes(tokens["patches"]))
            logits.append(F.normalize(coverage, p=1, dim=1) @ F.linear(middle, weights))
        return _HALVES_STEP * is_used * (logits[0] + logits[1])


def _standardized(tokens: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    # An image's result must not depend on its batch, so a batch's own statistics are not used.
    return F.batch_norm(tokens, norm.running_mean, norm.running_var)


@DETECTOR_REGISTRY.register()
class OwlDetector(Detector):
    """Labels each token's box by OWL-ViT's similarity to a class name, plus learned corrections.

    The corrections start at 0, so an untrained class is detected by its name alone. A scale, a bias
    and an objectness term are shared by all classes, which calibrates such a class too.
    """

    reads_features = True
    is_trainable = True
    queries: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        if cfg.MODEL.BACKBONE.NAME != OWL_BACKBONE:
            raise InputError(f"OwlDetector needs MODEL.BACKBONE.NAME {OWL_BACKBONE}")
        self._settings = node = cfg.MODEL.OWL.clone()
        threshold = cfg.MODEL.DETECTOR.SCORE_THRESH_TEST
        self.score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST if threshold < 0 else threshold
        self._max_detections = cfg.MODEL.DETECTOR.MAX_DETECTIONS or cfg.TEST.DETECTIONS_PER_IMAGE
        self._wanted_classes = cfg.MODEL.DETECTOR.CLASSES
        self.lr_factor = node.LR_FACTOR
        count = node.NUM_CLASSES or cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.register_buffer("queries", torch.zeros(count, node.TEXT_DIM))
        self.query_offsets = nn.Parameter(torch.zeros(count, node.TEXT_DIM))
        self.class_weights = nn.Parameter(torch.zeros(count, node.HIDDEN_DIM))
        self.class_biases = nn.Parameter(torch.zeros(count))
        self.token_encoder = _TokenEncoder(node.DIM, node.HIDDEN_DIM, node.DROPOUT)
        self.box_halves = _BoxHalves(count, node.DIM) if node.BOX_HALVES else None
        self.objectness = nn.Parameter(torch.zeros(node.HIDDEN_DIM))
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(()))

    @torch.no_grad()
    def set_vocabulary(self, vocabulary: Vocabulary, statistics: object = None) -> None:
        """Embed the names that have no query yet. Classes that are added later are not detected."""
        if not self.classes:
            self.classes = vocabulary.objects[: len(self.queries)]
            self._embed_new_names()

    def _embed_new_names(self) -> None:
        rows = torch.nonzero(~self.queries.any(dim=1))[:, 0].tolist()
        if rows:
            names = [plain_name(self.classes[row]) for row in rows]
            self.queries[rows] = embed_names(self._settings.NAME, names).to(self.queries)

    @torch.no_grad()
    def load(self) -> None:
        """Load the backbone, and change the classes to MODEL.DETECTOR.CLASSES if those are set."""
        load_owl(self._settings.NAME)
        if self._wanted_classes:
            self._set_classes(self._wanted_classes)

    def _set_classes(self, names: Sequence[str]) -> None:
        """Detect `names`. If one begins with "+", they are added to the present classes."""
        kept = self.classes if any(name.startswith("+") for name in names) else ()
        row_of = {plain_name(name): row for row, name in enumerate(self.classes)}
        distinct = {plain_name(x.removeprefix("+")): x.removeprefix("+") for x in (*kept, *names)}
        rows = [row_of.get(name, -1) for name in distinct]
        tables = [self.queries, self.query_offsets, self.class_weights, self.class_biases]
        if self.box_halves is not None:
            tables.append(self.box_halves.weights)
        for table in tables:
            table.data = torch.cat([table, torch.zeros_like(table[:1])])[rows]
        self.classes = list(distinct.values())
        self._embed_new_names()

    def preprocess(self, image: Tensor) -> dict[str, Any]:
        return {"size": image.shape[1:]}

    def _logits(self, tokens: Features, rows: Any = slice(None)) -> Tensor:
        """Return the (T, C) logits of an image's tokens, or of those at `rows`."""
        queries = F.pad(self.queries + _QUERY_STEP * self.query_offsets, (0, 1), value=1)
        similarity = tokens["embeddings"][rows].float() @ queries.T
        hidden = self.token_encoder(tokens["last"][rows].float())
        biases = _BIAS_STEP * (self.class_biases + self.bias)
        corrections = F.linear(hidden, self.class_weights + self.objectness, biases)
        if self.box_halves is not None:
            is_untrained = ~self.class_weights.any(dim=1)
            corrections = corrections + self.box_halves(tokens, rows, is_untrained)
        return (self.log_scale.exp() * similarity + corrections).float()

    def forward(self, inputs: Inputs, features: Any) -> list[Instances]:
        results = []
        for x, tokens in zip(inputs, features[TOKENS]):
            scores, labels = self._logits(tokens).sigmoid().max(dim=1)
            boxes = token_boxes(tokens, x["size"])
            lowest = _TRAINING_SCORE if self.training else min(self.score_thresh, _LOWEST_SCORE)
            rows = distinct_boxes(boxes, labels, scores, lowest)[: self._max_detections]
            found = Instances(
                x["size"], pred_boxes=Boxes(boxes), pred_classes=labels, scores=scores
            )
            results.append(found[rows])
        return results

    def losses(self, batched_inputs: Inputs, features: Any) -> Losses:
        images = [x for x in zip(batched_inputs, features[TOKENS]) if x[1] is not None]
        # Distributed training needs a gradient for every parameter, also in a batch without images.
        total = 0 * sum(parameter.sum() for parameter in self.parameters())
        for x, tokens in images:
            self.token_encoder.norm(tokens["last"].float())  # this updates its statistics
            if self.box_halves is not None:
                self.box_halves.norm(tokens["middle"].float())
            count = len(self.classes)
            rates = x.get("label_rates", torch.ones(count))[:count].to(self.device)
            truth = x["instances"][x["instances"].gt_classes < count].to(self.device)
            total = total + self._image_loss(tokens, truth, rates)
        # Without this, a class that has few examples loses what its name had told the detector.
        corrections = self.class_weights, self.query_offsets, self.class_biases
        size = sum(weight * x.square().sum() for weight, x in zip(_PENALTY_WEIGHTS, corrections))
        total = total + self._settings.PENALTY * len(images) * size
        return {"loss_cls": total / len(batched_inputs)}

    def _image_loss(self, tokens: Features, truth: Instances, label_rates: Tensor) -> Tensor:
        """Return the summed loss of one image's tokens.

        Each true box has one positive token. The other tokens are unlabelled, which is not the
        same as negative: an object of probability p is unlabelled with probability 1 - rate * p.

        Args:
            label_rates: (C,) the share of each class's objects that the image's labels include.
        """
        with torch.no_grad():
            probs = self._logits(tokens).sigmoid()
            boxes = token_boxes(tokens, truth.image_size)
            iou = iou_matrix(boxes, truth.gt_boxes.tensor, legacy=False)  # (T, G)
            true_classes = F.one_hot(truth.gt_classes, len(self.classes)).float()
            quality = (iou >= MATCH_IOU) * iou * (probs[:, truth.gt_classes] + 1e-4) ** 0.25
            is_best = (quality == quality.amax(dim=0)) & (quality > 0)
            is_positive = is_best.float() @ true_classes > 0
            is_labelled = (iou >= _SAME_OBJECT_IOU).any(dim=1, keepdim=True)
            rates = torch.where(is_labelled & (label_rates > 0), 1.0, label_rates)
            # NMS removes the other tokens of a true box, so their scores do not matter.
            rates = rates * ((iou >= MATCH_IOU).float() @ true_classes == 0)
            hardest = (probs * rates).amax(dim=1).argsort(descending=True)[:_TRAINED_TOKENS]
            rows = torch.nonzero(is_positive.any(dim=1).index_fill(0, hardest, True))[:, 0]
        logits = self._logits(tokens, rows)
        # log(1 - rate * p), computed without forming p
        unlabelled = F.softplus(logits + (1 - rates[rows]).log()) - F.softplus(logits)
        return -torch.where(is_positive[rows], F.logsigmoid(logits), unlabelled).sum()


def token_boxes(tokens: Features, image_size: Any) -> Tensor:
    """Return the (T, 4) boxes of an image's tokens, in its pixels."""
    return clip_boxes(tokens["boxes"] * size_tensor(image_size).max(), image_size, legacy=False)
