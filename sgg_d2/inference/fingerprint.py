"""Identify a model by its weights and settings, so that a job resumes only with the same one."""

from typing import Any

from detectron2.config import CfgNode

from ..config.plugins import without_unused_plugins
from ..modeling.backbones.vit import VIT_KEYS
from ..saved import SavedModel
from ..utils.files import digest

# Config keys that came after the first release, with the values that change nothing. They are left
# out of a fingerprint while they have those values, so that older jobs can still be resumed.
_LATER_KEYS = {
    "MODEL.ROI_ATTRIBUTE_HEAD.MIN_DESCRIBED": 0.0,
    "MODEL.ROI_RELATION_HEAD.LOSS_REWEIGHTING": 0.0,
    "TEST.PAIR_NMS": False,
    "TEST.PRECISION": "float32",
    VIT_KEYS: {"NAME": "facebook/dinov2-small", "REVISION": "", "SIZE": 224, "LR_FACTOR": 0.0},
}


def model_fingerprint(cfg: CfgNode, saved: SavedModel) -> dict[str, Any]:
    """Identify a model without its paths or its device, so that a job can go on elsewhere."""
    cfg = without_unused_plugins(cfg)
    cfg.defrost()
    cfg.MODEL.WEIGHTS = cfg.MODEL.DEVICE = ""
    del cfg.TEST["IMS_PER_BATCH"]
    head = cfg.MODEL.ROI_RELATION_HEAD
    if head.NAME not in ("Transformer", "VCTree", "PENet"):  # their keys came later too
        del head["TANG"], head["TRANSFORMER"], head["PENET"]
    for key, neutral_value in _LATER_KEYS.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        if node[name] == neutral_value:
            del node[name]
    settings = digest(node.dump().encode() for node in (cfg.MODEL, cfg.INPUT, cfg.TEST))
    return {"model": saved.digest, "settings": settings}
