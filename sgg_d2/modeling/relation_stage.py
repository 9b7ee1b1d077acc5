"""The relation stage, which any meta-architecture can call."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_backbone
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ..structures import ModelOutput
from ..utils.errors import InputError, check_choice
from .backbones.cache import record_source
from .backbones.vit import VIT_BACKBONE
from .batching import Features, Inputs, Shapes, batch_images, to_device
from .boxes import complete_detections
from .layout import model_layout
from .registries import lookup
from .relation.head import RelationHead
from .vocabulary import NamedModel, with_missing_counts


class PixelNormalizer(nn.Module):
    """Turns a model's (3, H, W) images into a backbone's input."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], swap_channels: bool = False
    ) -> None:
        """With `swap_channels`, RGB becomes BGR, or the reverse, before it is normalised."""
        super().__init__()
        self.swap_channels = swap_channels
        self.settings = mean, std, swap_channels
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, sources: list[Tensor], backbone: Backbone) -> ImageList:
        """Normalise images that are on any device, and pad them as `backbone` needs."""
        images = [
            x.flip(0) if self.swap_channels else x for x in to_device(sources, self.mean.device)
        ]
        batch = batch_images([(x - self.mean) / self.std for x in images], backbone)
        record_source(batch.tensor, sources, self.settings)
        return batch


class RelationStage(NamedModel):
    """Goes from inputs, feature maps and labelled boxes to losses or to ranked relations."""

    @configurable
    def __init__(
        self,
        *,
        head: RelationHead,
        num_classes: int,
        backbone: Backbone | None = None,
        normalizer: PixelNormalizer | None = None,
        data_config: CfgNode | None = None,
    ) -> None:
        """
        Args:
            num_classes: The number of object classes, without background.
            backbone, normalizer: The stage's own backbone, and what prepares its input. Without
                them, the head reads the feature maps that the stage is called with.
            data_config: A config that says where the names are, unless `set_vocabulary` is called.
        """
        super().__init__()
        self.head = head
        self.num_classes = num_classes
        self.backbone = backbone
        self.normalizer = normalizer
        self._data_config = data_config
        head.is_in_stage = True

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Shapes) -> dict[str, Any]:
        """`input_shape` is the `output_shape()` of the detector's backbone."""
        cfg = with_missing_counts(cfg)
        parts: dict[str, Any] = {}
        if model_layout(cfg).relation_backbone:
            backbone_cfg = relation_backbone_config(cfg)
            parts["backbone"] = build_backbone(backbone_cfg)
            parts["normalizer"] = PixelNormalizer(
                backbone_cfg.MODEL.PIXEL_MEAN,
                backbone_cfg.MODEL.PIXEL_STD,
                swap_channels=backbone_cfg.INPUT.FORMAT != cfg.INPUT.FORMAT,
            )
            input_shape = parts["backbone"].output_shape()
        return {
            "head": RelationHead(cfg, input_shape),
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "data_config": cfg.clone(),
            **parts,
        }

    @property
    def reads_detector_maps(self) -> bool:
        """Whether the head pools from the feature maps of the detector's backbone."""
        return self.head.pooler is not None and self.backbone is None

    @property
    def shares_box_features(self) -> bool:
        """Whether the boxes need `features`, the vectors of the detector's box head."""
        return self.head.predictor.shares_box_features

    def feature_maps(self, batched_inputs: Inputs, detector_maps: Features) -> Features:
        """Return the maps that the head pools from: its own backbone's, or else the detector's.

        If the predictor `works_without_pixels`, an input may lack its "image". Its maps are zeros.
        """
        if self.backbone is None:
            return detector_maps
        assert self.normalizer is not None, "a backbone needs a normalizer"
        images = [x["image"] for x in batched_inputs if "image" in x]
        if len(images) == len(batched_inputs):
            return self.backbone(self.normalizer(images, self.backbone).tensor)
        if not self.head.predictor.works_without_pixels:
            raise InputError('an input has no "image", and this model needs one')
        if not (images or self.training):
            zeros = next(self.head.parameters()).new_zeros
            return {
                name: zeros(len(batched_inputs), x.channels, x.height or 1, x.width or 1)
                for name, x in self.backbone.output_shape().items()
            }
        # The backbone runs even if there is no image, since distributed training needs that.
        batch = self.normalizer(images or [torch.zeros(3, 32, 32)], self.backbone)
        maps = self.backbone(batch.tensor)
        rows = [row for row, x in enumerate(batched_inputs) if "image" in x]
        return {name: _spread(x, rows, len(batched_inputs)) for name, x in maps.items()}

    def forward(
        self,
        batched_inputs: Inputs,
        features: Features,
        instances: list[Instances],
        mode: str = "sgdet",
    ) -> Any:
        """Relate the boxes of a batch of images.

        Args:
            batched_inputs: The model's inputs. In training each has the true "instances" and
                "relations". In testing each may have "given_pairs".
            features: The feature maps of the detector's backbone, by name.
            instances: Each image's boxes, with `pred_boxes`, `pred_classes` and, optionally,
                `scores`, in the pixels of its "image".
            mode: What the model was given. Outside "sgdet" and "sgcls", labels are never refined.

        Returns:
            In training, a dict of losses. Otherwise a dict for each image, with "instances" and
            "relations". The relations refer to boxes by position, so drop no box afterwards.
        """
        self._settle_names()
        maps = self.feature_maps(batched_inputs, features)
        objects = [complete_detections(x, self.num_classes) for x in instances]
        if self.head.training:
            if any("relations" not in x for x in batched_inputs):
                raise InputError('an input has no "relations"; load the data with SceneGraphMapper')
            truth = [x["instances"] for x in batched_inputs]
            relations = [x["relations"] for x in batched_inputs]
            return self.head.losses(maps, objects, truth, relations)
        pairs = [x.get("given_pairs") for x in batched_inputs]
        pairs = to_device(pairs, objects[0].pred_boxes.device)
        outputs = list(map(ModelOutput, self.head(maps, objects, pairs, mode)))
        for output in outputs:
            output.vocabulary = self.vocabulary
        return outputs


def _spread(maps: Tensor, rows: list[int], count: int) -> Tensor:
    """Return `count` maps of zeros, with the first of `maps` placed in the given `rows`."""
    result = maps.new_zeros(count, *maps.shape[2:], maps.shape[1]).permute(0, 3, 1, 2)
    result[rows] = maps[: len(rows)]
    return result


def relation_backbone_config(cfg: CfgNode) -> CfgNode:
    """Return `cfg` as the relation backbone sees it: MODEL.RELATION_BACKBONE laid over MODEL."""
    cfg = cfg.clone()
    cfg.defrost()
    settings = cfg.MODEL.RELATION_BACKBONE.clone()
    lookup(BACKBONE_REGISTRY, settings.NAME, "MODEL.RELATION_BACKBONE.NAME")
    cfg.MODEL.BACKBONE.NAME = settings.pop("NAME")
    cfg.MODEL.BACKBONE.FREEZE_AT = settings.pop("FREEZE_AT")
    del settings["CACHE_MB"], settings["VIT"]
    image_format = settings.pop("FORMAT")
    if cfg.MODEL.BACKBONE.NAME == VIT_BACKBONE:  # it takes RGB from 0 to 1, and normalises that
        image_format = "RGB"
        settings.update(PIXEL_MEAN=[0.0] * 3, PIXEL_STD=[255.0] * 3)
    if image_format:
        check_choice("INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB", "BGR"))
        check_choice("MODEL.RELATION_BACKBONE.FORMAT", image_format, ("RGB", "BGR"))
        cfg.INPUT.FORMAT = image_format
    try:
        cfg.MODEL.merge_from_other_cfg(settings)
    except (KeyError, ValueError) as error:
        raise InputError(f"MODEL.RELATION_BACKBONE: {error.args[0]}") from None
    return cfg
