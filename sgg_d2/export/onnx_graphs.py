"""A model as a function of plain tensors, for tracing. docs/export.md gives inputs and outputs."""

from typing import Any

import torch
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.onnx.operators import shape_as_tensor

from ..modeling import SceneGraphRCNN
from ..modeling.detections import complete_detections


class RelationStage(nn.Module):
    """From an image, or only its size, and labelled boxes to ranked triplets."""

    def __init__(self, model: SceneGraphRCNN, reads_pixels: bool) -> None:
        super().__init__()
        self.model, self.reads_pixels = model, reads_pixels
        self.inputs = ["image" if reads_pixels else "image_size", "boxes", "labels", "scores"]
        self.outputs = ["triplets", "triplet_scores"]
        if model.roi_heads.relation_head.refine_labels:
            self.outputs += ["refined_labels", "refined_scores"]

    def forward(self, image: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        inputs, features, size = [], dict[str, Tensor](), image
        if self.reads_pixels:
            inputs, size = self._inputs(image), shape_as_tensor(image)[:2]
            features = self.model._features(inputs, self.model._shares_box_features)[1]
        return self._relate(inputs, features, size, *given)

    def _inputs(self, image: Tensor) -> list[dict[str, Any]]:
        channels = image.permute(2, 0, 1).float()
        return [{"image": channels.flip(0) if self.model.input_format == "BGR" else channels}]

    def _relate(
        self,
        inputs: list[dict[str, Any]],
        features: dict[str, Tensor],
        size: Tensor,
        boxes: Tensor,
        labels: Tensor,
        scores: Tensor,
        class_probs: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        # Many of ONNX Runtime's kernels fail on empty tensors. So there are always two boxes and
        # a pair, and where any had to be added, the triplets are cut off at the end.
        heads, count = self.model.roi_heads, shape_as_tensor(boxes)[0]
        objects = Instances(size, pred_boxes=Boxes(_at_least(boxes, count, 2)))
        objects.pred_classes, objects.scores = (_at_least(x, count, 2) for x in (labels, scores))
        if class_probs is not None:
            objects.pred_class_probs = _at_least(class_probs, count, 2)
        objects = complete_detections(objects, heads.num_classes)
        if self.model._shares_box_features:
            objects.features = heads.box_features(features, [objects.pred_boxes])

        head = heads.relation_head
        pairs = head.proposer(objects)
        found = shape_as_tensor(pairs)[0]
        maps = self.model._relation_features(inputs, features)
        seen, probs, _ = head.score(maps, [objects], [pairs := _at_least(pairs, found, 1)])
        rows, predicates, ranked = head.ranking.triplets(pairs, probs, seen[0].scores)
        real = ((count >= 2) & (found >= 1)).long() * 2**62
        triplets = torch.cat([pairs[rows], predicates[:, None]], dim=1)
        refined = [seen[0].pred_classes, seen[0].scores] if head.refine_labels else []
        return triplets[:real], ranked[:real], *(x[:count] for x in refined)


def _at_least(rows: Tensor, count: Tensor, least: int) -> Tensor:
    """With rows of zeros added, if there are fewer."""
    return torch.cat([rows, rows.new_zeros(least, *rows.shape[1:])])[: count.clamp(min=least)]


class WholeModel(RelationStage):
    """From an image to its detections and their ranked triplets."""

    def __init__(self, model: SceneGraphRCNN) -> None:
        super().__init__(model, reads_pixels=True)
        self.inputs, self.outputs = ["image"], ["boxes", "labels", "scores", *self.outputs]

    def forward(self, image: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        heads, inputs = self.model.roi_heads, self._inputs(image)
        images, features = self.model._features(inputs, True)
        proposals = self.model._propose(inputs, images, features)[0]
        # Detectron2's own inference is what our per_class filter does, and it can be traced.
        vectors = heads.box_features(features, [proposals[0].proposal_boxes])
        (logits, deltas), own = heads.box_predictor(vectors), heads.detection_filter
        sources, probs = proposals[0].proposal_boxes.tensor, logits.softmax(dim=1)
        boxes = heads.box_predictor.box2box_transform.apply_deltas(deltas, sources)
        found, rows = fast_rcnn_inference_single_image(
            boxes, probs, proposals[0].image_size, own.score_thresh, own.nms_thresh, own.max_count
        )
        kept = torch.nonzero(found.pred_boxes.nonempty())[:, 0]
        fields = found.pred_boxes.tensor, found.pred_classes, found.scores
        boxes, labels, scores = (x[kept] for x in fields)
        size = shape_as_tensor(image)[:2]
        triplets = self._relate(inputs, features, size, boxes, labels, scores, probs[rows[kept]])
        return boxes, labels, scores, *triplets
