"""The paper's feature pyramid."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor


class BilinearFPN(FPN):
    """Upsamples bilinearly on the way down, where Detectron2 takes the nearest value."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.bottom_up(x)
        results: list[Tensor] = []
        above = None
        for name, lateral, output in zip(
            reversed(self.in_features), self.lateral_convs, self.output_convs
        ):
            merged = lateral(maps[name])
            if above is not None:
                merged = merged + F.interpolate(above, merged.shape[-2:], mode="bilinear")
            results.insert(0, output(merged))
            above = merged
        return dict(zip(self._out_features, [*results, *self.top_block(results[-1])]))


@BACKBONE_REGISTRY.register()
def build_resnet_bilinear_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BilinearFPN:
    return BilinearFPN(
        bottom_up=build_resnet_backbone(cfg, input_shape),
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
    )
