"""Recording which revision of a Hugging Face ViT a model was trained with."""

from detectron2.config import CfgNode

from ..modeling.backbones.vit import load_vit
from ..modeling.layout import model_layout
from ..saved.model import configured_weights


def with_vit_revision(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with the REVISION of its ViT filled in, if it has a ViT and leaves that empty.

    The revision is the one that MODEL.WEIGHTS was trained with, or else the latest.
    """
    vit = cfg.MODEL.RELATION_BACKBONE.VIT
    if vit.REVISION or not model_layout(cfg).vit:
        return cfg
    saved = configured_weights(cfg)
    saved_model = saved.config.get("MODEL", {}) if saved else {}
    saved_vit = saved_model.get("RELATION_BACKBONE", {}).get("VIT", {})
    revision = saved_vit.get("REVISION") if saved_vit.get("NAME") == vit.NAME else ""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.RELATION_BACKBONE.VIT.REVISION = revision or load_vit(vit.NAME).revision
    return cfg
