"""SceneGraphRCNN: what is given is not predicted."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.evaluation import inference_context
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_HEADS_REGISTRY,
    Backbone,
    GeneralizedRCNN,
    build_backbone,
    build_proposal_generator,
)
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..utils.errors import InputError, check_choice
from ..vocabulary import Vocabulary
from .detections import complete_detections, to_original_size, truth_as_detections
from .layout import TRAIN_BOXES, model_layout, relation_backbone_config
from .legacy.rpn import LegacyRPN
from .roi_heads import Features, Shapes

Inputs = list[dict[str, Any]]


def _build_rpn(cfg: CfgNode, shape: Shapes) -> nn.Module | None:
    if cfg.MODEL.LEGACY_BOX_ARITHMETIC and cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RPN":
        return LegacyRPN(cfg, shape)
    return build_proposal_generator(cfg, shape)


def _mode(x: dict[str, Any]) -> str:
    """Labels without scores are true ones, and labels with scores are some detector's."""
    given = x.get("given_instances")
    if given is not None and not given.has("pred_classes"):
        return "sgcls"
    if given is None or given.has("scores"):
        return "sgdet"
    return "forced" if "given_pairs" in x else "predcls"


@META_ARCH_REGISTRY.register()
class SceneGraphRCNN(GeneralizedRCNN):
    """Takes an image and, optionally, boxes, their labels and pairs, and fills in the rest.

    Each input is Detectron2's usual dict, in which "image" is needed only if the model reads
    pixels. It may also hold:

    * "given_instances": Instances with `pred_boxes` in the pixels of "image", and optionally
      `pred_classes` and `scores`.
    * "given_pairs": (n, 2) indices into those. Each row is answered, whatever its score.
    * "relations": in training, the true Relations among "instances".

    Each output has "instances" and, with a relation head, "relations".
    """

    vocabulary: Vocabulary | None = None  # set by whoever knows the names

    @configurable
    def __init__(
        self,
        *,
        relation_backbone: Backbone | None = None,
        relation_pixel_mean: Sequence[float] | None = None,
        relation_pixel_std: Sequence[float] | None = None,
        relation_swaps_channels: bool = False,
        train_boxes: str = "detector",
        freeze_detector: bool = False,
        test_proposals: int = 1000,
        legacy: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            relation_backbone: the relation head's own backbone; with None it shares `backbone`.
            relation_pixel_mean, relation_pixel_std, relation_swaps_channels: how that backbone's
                input differs from the detector's.
            train_boxes: relations are learned on the boxes of the "detector", those given in
                the input ("file") or the "truth".
            freeze_detector: train the relation stage alone.
            test_proposals: how many proposals a detector in training turns into detections.
            kwargs: GeneralizedRCNN's, where `backbone` and `proposal_generator` may be None.
        """
        super().__init__(**kwargs)
        check_choice("MODEL.ROI_RELATION_HEAD.TRAIN_BOXES", train_boxes, TRAIN_BOXES)
        self.relation_backbone = relation_backbone
        for name, own in (("pixel_mean", relation_pixel_mean), ("pixel_std", relation_pixel_std)):
            values = torch.tensor(own or kwargs[name], dtype=torch.float32).view(-1, 1, 1)
            self.register_buffer(f"relation_{name}", values, persistent=False)
        self.relation_swaps_channels = relation_swaps_channels
        self.train_boxes, self.freeze_detector = train_boxes, freeze_detector
        self.test_proposals, self.legacy = test_proposals, legacy
        for part in self._frozen_parts():
            part.requires_grad_(False).eval()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        layout = model_layout(cfg)
        backbone = build_backbone(cfg) if layout.backbone else None
        shape = {} if backbone is None else backbone.output_shape()
        if layout.detector or cfg.MODEL.ATTRIBUTE_ON:
            for name in cfg.MODEL.ROI_HEADS.IN_FEATURES:
                check_choice("MODEL.ROI_HEADS.IN_FEATURES", name, shape)
        relation: dict[str, Any] = {}
        if layout.relation_backbone:
            own = relation_backbone_config(cfg)
            relation = {
                "relation_backbone": build_backbone(own),
                "relation_pixel_mean": own.MODEL.PIXEL_MEAN,
                "relation_pixel_std": own.MODEL.PIXEL_STD,
                "relation_swaps_channels": own.INPUT.FORMAT != cfg.INPUT.FORMAT,
            }
        relation_shape = relation["relation_backbone"].output_shape() if relation else shape
        heads = ROI_HEADS_REGISTRY.get(cfg.MODEL.ROI_HEADS.NAME)
        return {
            "backbone": backbone,
            "proposal_generator": _build_rpn(cfg, shape) if layout.detector else None,
            "roi_heads": heads(cfg, shape, relation_shape=relation_shape),
            "input_format": cfg.INPUT.FORMAT,
            "vis_period": cfg.VIS_PERIOD,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "train_boxes": cfg.MODEL.ROI_RELATION_HEAD.TRAIN_BOXES,
            "freeze_detector": layout.frozen_detector,
            "test_proposals": cfg.MODEL.RPN.POST_NMS_TOPK_TEST,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
            **relation,
        }

    def _frozen_parts(self) -> list[nn.Module]:
        if not self.freeze_detector:
            return []
        heads = [part for name, part in self.roi_heads.named_children() if name != "relation_head"]
        return [p for p in (self.backbone, self.proposal_generator, *heads) if p is not None]

    def train(self, mode: bool = True) -> "SceneGraphRCNN":
        """A frozen detector stays in eval mode, so that training sees test-time detections."""
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        return self

    def forward(self, batched_inputs: Inputs) -> Any:
        """The losses in training, and otherwise the outputs of `inference`."""
        if not self.training:
            return self.inference(batched_inputs)
        heads = self.roi_heads
        truth = [x["instances"].to(self.device) for x in batched_inputs]
        trains_boxes = heads.has_box_branch and not self.freeze_detector
        trains_attributes = heads.attribute_head is not None and not self.freeze_detector
        detects = heads.relation_head is not None and self.train_boxes == "detector"
        needed = trains_boxes or trains_attributes or detects or self._shares_box_features
        images, features = self._features(batched_inputs, needed)

        losses: dict[str, Tensor] = {}
        proposals = None
        if trains_boxes or detects:
            proposals, losses = self._propose(batched_inputs, images, features, truth)
            if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
                self.visualize_training(batched_inputs, proposals)
        if trains_boxes or trains_attributes:
            losses.update(heads(images, features, proposals, truth)[1])
        if heads.relation_head is not None:
            objects = self._training_objects(batched_inputs, features, proposals, truth)
            relations = [x["relations"].to(self.device) for x in batched_inputs]
            maps = self._relation_features(batched_inputs, features)
            losses.update(heads.relation_head.losses(maps, objects, truth, relations))
        return losses

    def _training_objects(
        self, inputs: Inputs, features: Features, proposals: Any, truth: list[Instances]
    ) -> list[Instances]:
        heads = self.roi_heads
        if self.train_boxes == "truth":
            objects = [truth_as_detections(x, heads.num_classes) for x in truth]
        elif self.train_boxes == "file":
            given = [x["given_instances"].to(self.device) for x in inputs]
            objects = [complete_detections(x, heads.num_classes) for x in given]
        else:
            with torch.no_grad(), inference_context(self):
                return heads.detect(features, [x[: self.test_proposals] for x in proposals])
        if self._shares_box_features:
            heads.set_features(features, objects)
        return objects

    @property
    def _shares_box_features(self) -> bool:
        head = self.roi_heads.relation_head
        return head is not None and head.predictor.shares_box_features

    def inference(
        self,
        batched_inputs: Inputs,
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
        *,
        with_features: bool = False,
    ) -> Inputs:
        """
        Args:
            detected_instances: another way to pass each input's "given_instances".
            do_postprocess: scale the boxes to each input's "height" and "width".
            with_features: give the boxes `features` even where nothing else needs the box head.
        """
        assert not self.training
        if detected_instances is not None:
            batched_inputs = [
                {**x, "given_instances": given}
                for x, given in zip(batched_inputs, detected_instances)
            ]
        groups = defaultdict(list)
        for index, x in enumerate(batched_inputs):
            groups[self._group(x)].append(index)
        outputs: dict[int, dict[str, Any]] = {}
        for indices in groups.values():
            inputs = [batched_inputs[i] for i in indices]
            outputs.update(zip(indices, self._infer(inputs, with_features)))
        for index, x in enumerate(batched_inputs if do_postprocess else ()):
            found = outputs[index]["instances"]
            size = x.get("height") or found.image_size[0], x.get("width") or found.image_size[1]
            outputs[index]["instances"] = to_original_size(found, *size, self.legacy)
        return [outputs[index] for index in range(len(batched_inputs))]

    def _group(self, x: dict[str, Any]) -> tuple:
        """Inputs run together if they are given the same, and padded as they would be alone."""
        backbones = [b for b in (self.backbone, self.relation_backbone) if b is not None]
        steps = [max(backbone.size_divisibility, 1) for backbone in backbones]
        padded = [-(-side // step) for step in steps for side in x["image"].shape[-2:]]
        return _mode(x), "given_instances" in x, *padded

    def _infer(self, inputs: Inputs, with_features: bool) -> Inputs:
        heads = self.roi_heads
        given = [x["given_instances"].to(self.device) for x in inputs if "given_instances" in x]
        labelled = bool(given) and given[0].has("pred_classes")
        needed = not labelled or heads.attribute_head is not None or self._shares_box_features
        needed = needed or (with_features and heads.has_box_branch)
        images, features = self._features(inputs, needed)
        if given:
            instances = heads.forward_with_given_boxes(features if needed else {}, given)
        else:
            instances, _ = heads(images, features, self._propose(inputs, images, features)[0])
        if heads.relation_head is None:
            return [{"instances": x} for x in instances]
        pairs = [x["given_pairs"].to(self.device) if "given_pairs" in x else None for x in inputs]
        maps = self._relation_features(inputs, features)
        return heads.relation_head(maps, instances, pairs, _mode(inputs[0]))

    def _features(self, inputs: Inputs, needed: bool) -> tuple[ImageList | None, Features]:
        """The detector backbone's maps, if they are `needed` or the relation head shares them."""
        head = self.roi_heads.relation_head
        shared = head is not None and head.pooler is not None and self.relation_backbone is None
        if self.backbone is None or not (needed or shared):
            return None, {}
        images = self.preprocess_image(inputs)
        return images, self.backbone(images.tensor)

    def _propose(
        self, inputs: Inputs, images: Any, features: Features, truth: list[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.proposal_generator is not None:
            return self.proposal_generator(images, features, truth)
        if self.roi_heads.has_box_branch and "proposals" in inputs[0]:
            return [x["proposals"].to(self.device) for x in inputs], {}
        raise InputError('this model has no detector, so each input needs "given_instances"')

    def _relation_features(self, inputs: Inputs, detector_features: Features) -> Features:
        if self.relation_backbone is None:
            return detector_features
        images = [x["image"].to(self.device) for x in inputs]
        images = [x.flip(0) if self.relation_swaps_channels else x for x in images]
        images = [(x - self.relation_pixel_mean) / self.relation_pixel_std for x in images]
        padded = ImageList.from_tensors(images, self.relation_backbone.size_divisibility)
        return self.relation_backbone(padded.tensor)
