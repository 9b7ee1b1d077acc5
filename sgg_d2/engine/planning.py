"""What a run will do: the weights that it tests, resumes or starts from."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from ..model_zoo.timm_resnet import is_timm_name
from ..modeling.layout import model_layout
from ..modeling.relation.predictor import predictor_class
from .checkpoint_file import read_checkpoint, stored_origins, weights_digest
from .checkpointer import last_whole_checkpoint
from .config_check import check_config
from .names import model_vocabulary, with_class_counts
from .run_folder import checkpoints_in, last_checkpoint_in

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    """
    Attributes:
        cfg: with the weights and the class counts settled, so that the saved one is what ran.
        resumes: its MODEL.WEIGHTS is a checkpoint of this run.
        rewinds: that is one which the user picked.
        overwrite: keep nothing that the run replaces.
    """

    cfg: CfgNode
    eval_only: bool = False
    resumes: bool = False
    rewinds: bool = False
    overwrite: bool = False


def plan_run(
    cfg: CfgNode,
    *,
    eval_only: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    weights_given: bool = False,
) -> Plan:
    """`weights_given`: the user has named MODEL.WEIGHTS, and not only a config."""
    check_config(cfg, eval_only)
    plan = Plan(cfg := cfg.clone(), eval_only, overwrite=overwrite)
    folder, weights = Path(cfg.OUTPUT_DIR), cfg.MODEL.WEIGHTS
    # ImageNet weights are where training started, not something to test.
    is_file = bool(weights) and not is_timm_name(weights)
    given = weights if weights_given and is_file else ""
    if eval_only:
        last = last_checkpoint_in(folder)
        if not is_file:  # a model that learns nothing is counted anew: its data may have changed
            cfg.MODEL.WEIGHTS = str(last or "") if _has_parameters(cfg) else ""
        elif resume and last and not given:
            cfg.MODEL.WEIGHTS = str(last)
    elif resume and (last := last_whole_checkpoint(cfg)):
        if not _is_stale(last, given):
            cfg.MODEL.WEIGHTS, plan.resumes = str(last), True
        elif any(os.path.samefile(given, path) for path in checkpoints_in(folder)):
            plan.resumes = plan.rewinds = True
        else:
            logger.warning(f"{last} is of a run from other weights; this one starts from {given}.")
    plan.cfg = with_class_counts(cfg, model_vocabulary(cfg, testing=eval_only))
    return plan


def _is_stale(last: Path, given: str) -> bool:
    """The same command, run again with --resume, names the weights that its run started from."""
    if not given or not os.path.exists(given) or os.path.samefile(given, last):
        return False
    origins = stored_origins(read_checkpoint(str(last)))
    return origins is not None and weights_digest(given) not in origins


def _has_parameters(cfg: CfgNode) -> bool:
    return model_layout(cfg).reads_pixels or _learns_relations(cfg)


def _learns_relations(cfg: CfgNode) -> bool:
    return cfg.MODEL.RELATION_ON and predictor_class(cfg).build_loss(cfg) is not None


def learns(cfg: CfgNode) -> bool:
    layout = model_layout(cfg)
    return _learns_relations(cfg) or (layout.backbone and not layout.frozen_detector)
