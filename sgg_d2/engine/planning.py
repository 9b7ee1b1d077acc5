"""What a run will do: the weights that it tests, resumes or starts from."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint.checkpointer import last_whole_checkpoint
from ..checkpoint.names import model_vocabulary, with_class_counts
from ..checkpoint.reading import read_checkpoint, stored_config, stored_origins, weights_digest
from ..checkpoint.timm import is_timm_name
from ..config.checks import check_config
from ..modeling.layout import model_layout
from ..modeling.relation.predictor import predictor_class
from .output_dir import TAG, checkpoints_in, last_checkpoint_in

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    """
    Attributes:
        cfg: with the weights and the class counts settled, so that the saved one is what ran.
        resumes: its MODEL.WEIGHTS is a checkpoint of this run.
        rewinds: that is one which the user picked.
        named: the file of weights that the user has named, if any.
        overwrite: keep nothing that the run replaces.
    """

    cfg: CfgNode
    eval_only: bool = False
    resumes: bool = False
    rewinds: bool = False
    named: str = ""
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
        _plan_resuming(plan, last, given)
    plan.cfg = with_class_counts(cfg, model_vocabulary(cfg, testing=eval_only))
    return plan


def _plan_resuming(plan: Plan, last: Path, given: str) -> None:
    """The same command, run again with --resume, names the weights that its run started from."""
    if given and not os.path.exists(given):
        logger.warning(f"{given} is no file here, so the run goes on from {last}.")
    elif given and not os.path.samefile(given, last):
        checkpoint = read_checkpoint(str(last))
        own = any(os.path.samefile(given, path) for path in checkpoints_in(last.parent))
        started, plan.named = _started_from(checkpoint, given, own), given
        if started is False and own:
            plan.resumes = plan.rewinds = True
            return
        if started is False:
            logger.warning(f"{last} is of a run from other weights; this one starts from {given}.")
            return
        if started is None or own:
            force = f"write its name in {last.parent / TAG}" if own else "drop --resume"
            logger.warning(f"The run goes on from {last}. To go back to {given}, {force}.")
    plan.cfg.MODEL.WEIGHTS, plan.resumes = str(last), True


def _started_from(checkpoint: dict[str, Any], given: str, own: bool) -> bool | None:
    """None where a checkpoint without digests cannot tell: resuming has changed its config."""
    if (origins := stored_origins(checkpoint)) is not None:
        return weights_digest(given) in origins
    config = stored_config(checkpoint)
    theirs = Path(config.get("MODEL", {}).get("WEIGHTS", ""))
    if own or theirs == Path(given):
        return not own
    was_resumed = bool(theirs.name) and theirs.parent == Path(config.get("OUTPUT_DIR", ""))
    return None if was_resumed or theirs.name == Path(given).name else False


def _has_parameters(cfg: CfgNode) -> bool:
    return model_layout(cfg).reads_pixels or _learns_relations(cfg)


def _learns_relations(cfg: CfgNode) -> bool:
    return cfg.MODEL.RELATION_ON and predictor_class(cfg).build_loss(cfg) is not None


def learns(cfg: CfgNode) -> bool:
    layout = model_layout(cfg)
    return _learns_relations(cfg) or (layout.backbone and not layout.frozen_detector)
