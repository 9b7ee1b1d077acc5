"""Settings that would otherwise fail deep inside Detectron2, or be ignored without a word."""

import logging
from functools import reduce
from operator import getitem

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY

from ..modeling.layout import model_layout
from ..modeling.precision import PRECISIONS
from ..modeling.registries import lookup
from ..utils.errors import InputError, check_choice

logger = logging.getLogger(__name__)

_POSITIVE = (
    "INPUT.MAX_SIZE_TEST",
    "SOLVER.MAX_ITER",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.IMS_PER_BATCH",
    "MODEL.ROI_ATTRIBUTE_HEAD.FC_DIM",
    *(
        f"MODEL.ROI_RELATION_HEAD.{key}"
        for key in (
            *("FC_DIM", "POOLER_RESOLUTION", "IMP.DIM", "IMP.STEPS", "MSDN.DIM", "MSDN.STEPS"),
            *("GRCNN.DIM", "GRCNN.FEATURE_STEPS", "GRCNN.SCORE_STEPS"),
            *("GRCNN.PAIRS_TRAIN", "GRCNN.PAIRS_TEST", "MOTIFS.DIM", "MOTIFS.EDGE_LAYERS"),
            *("MOTIFS.EMBED_DIM", "MOTIFS.POSITION_DIM", "MOTIFS.BOXES_TRAIN"),
            *("PAIR_TRANSFORMER.DIM", "PAIR_TRANSFORMER.TEXT_DIM"),
        )
    ),
)


def check_model_config(cfg: CfgNode) -> None:
    for key in _POSITIVE:
        if (value := reduce(getitem, key.split("."), cfg)) <= 0:
            raise InputError(f"{key} is {value}, and must be positive")
    try:
        if torch.device(cfg.MODEL.DEVICE).type != "cuda":  # load_config has seen to that
            torch.empty(1, device=cfg.MODEL.DEVICE)
    except (RuntimeError, AssertionError, ImportError):
        device = f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}, which this machine lacks"
        raise InputError(f"{device}; use cpu or cuda") from None
    check_choice("TEST.PRECISION", cfg.TEST.PRECISION, PRECISIONS)
    if cfg.INPUT.MIN_SIZE_TEST < 0:
        raise InputError(f"INPUT.MIN_SIZE_TEST is {cfg.INPUT.MIN_SIZE_TEST}; 0 keeps each size")
    if model_layout(cfg).backbone:
        lookup(BACKBONE_REGISTRY, cfg.MODEL.BACKBONE.NAME, "MODEL.BACKBONE.NAME")


def check_config(cfg: CfgNode, eval_only: bool) -> None:
    """For a run that trains, or only tests."""
    check_model_config(cfg)
    own = cfg.MODEL.RELATION_BACKBONE
    laid_over = own.keys() - {"NAME", "FREEZE_AT", "WEIGHTS", "FORMAT", "CACHE_MB"}
    if not own.NAME and (own.WEIGHTS or laid_over):
        logger.warning("MODEL.RELATION_BACKBONE's settings are unused: it has no NAME.")
    if cfg.DATASETS.DETECTION_FILES_TEST and "sgdet" not in cfg.TEST.RELATION_MODES:
        logger.warning("DATASETS.DETECTION_FILES_TEST is unused: TEST.RELATION_MODES lacks sgdet.")
    if eval_only:
        if not (cfg.DATASETS.TEST and cfg.TEST.RELATION_MODES):
            raise InputError("there is nothing to test: set DATASETS.TEST and TEST.RELATION_MODES")
        return
    schedules = ("WarmupMultiStepLR", "WarmupCosineLR")
    check_choice("SOLVER.LR_SCHEDULER_NAME", cfg.SOLVER.LR_SCHEDULER_NAME, schedules)
    if cfg.DATASETS.DETECTION_FILES_TRAIN and cfg.MODEL.ROI_RELATION_HEAD.TRAIN_BOXES != "file":
        logger.warning('DATASETS.DETECTION_FILES_TRAIN is unused: TRAIN_BOXES is not "file".')
