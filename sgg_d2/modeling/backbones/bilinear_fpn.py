"""The feature pyramid network (FPN) of the paper's code."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor


class BilinearFPN(FPN):
    """An FPN whose top-down path upsamples bilinearly, not by nearest neighbour."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.bottom_up(x)
        results: list[Tensor] = []
        coarser = None
        for name, lateral, output in zip(
            reversed(self.in_features), self.lateral_convs, self.output_convs
        ):
            merged = lateral(maps[name])
            if coarser is not None:
                merged = merged + F.interpolate(coarser, merged.shape[-2:], mode="bilinear")
            results.insert(0, output(merged))
            coarser = merged
        return dict(zip(self._out_features, [*results, *self.top_block(results[-1])]))


@BACKBONE_REGISTRY.register()
def build_resnet_bilinear_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BilinearFPN:
    """Build a ResNet with a `BilinearFPN` on top."""
    return BilinearFPN(
        bottom_up=build_resnet_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
    )
