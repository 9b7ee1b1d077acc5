"""One run of train_net.py or of the demo: train and test, or only test."""

import argparse
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, default_argument_parser, default_setup, launch
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from ..errors import InputError
from ..model_zoo.timm_resnet import is_timm_name
from ..modeling.layout import model_layout
from ..modeling.relation.predictor import predictor_class
from .checkpointer import SceneGraphCheckpointer, last_checkpoint
from .config_check import check_config
from .defaults import add_data_flags, config_from_flags
from .names import model_vocabulary, with_class_counts
from .starting import start_from
from .trainer import SceneGraphTrainer

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Parse Detectron2's usual flags and run."""
    parser = default_argument_parser(epilog="docs/training.md has examples.")
    parser.prog = prog or parser.prog
    add_data_flags(parser)
    args = parser.parse_args(argv)
    if not (args.config_file or args.train):
        parser.error("give --train and --val, or --config-file")
    processes = args.num_gpus * args.num_machines
    if processes > 1 and args.num_gpus > torch.cuda.device_count():
        raise InputError(f"--num-gpus is {args.num_gpus}; there are {torch.cuda.device_count()}")
    launch(_worker, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))


def _worker(args: argparse.Namespace) -> None:
    cfg = prepare(config_from_flags(args), args.eval_only, args.resume)
    default_setup(cfg, args)
    setup_logger(cfg.OUTPUT_DIR, comm.get_rank(), name="sgg_d2")
    run(cfg, eval_only=args.eval_only, resume=args.resume)


def prepare(cfg: CfgNode, eval_only: bool = False, resume: bool = False) -> CfgNode:
    """Settle the weights and the class counts, so that the saved config is the one that ran."""
    check_config(cfg, eval_only)
    cfg = cfg.clone()
    # ImageNet weights in a config are where training started, not something to test.
    unset = not cfg.MODEL.WEIGHTS or is_timm_name(cfg.MODEL.WEIGHTS)
    if eval_only and unset:
        # A model that learns nothing is counted anew: its training set may have changed.
        cfg.MODEL.WEIGHTS = (last_checkpoint(cfg) or "") if _has_parameters(cfg) else ""
    elif resume and (last := last_checkpoint(cfg)):
        cfg.MODEL.WEIGHTS = last
    return with_class_counts(cfg, model_vocabulary(cfg, testing=eval_only))


def _has_parameters(cfg: CfgNode) -> bool:
    return model_layout(cfg).reads_pixels or _learns_relations(cfg)


def _learns_relations(cfg: CfgNode) -> bool:
    return cfg.MODEL.RELATION_ON and predictor_class(cfg).build_loss(cfg) is not None


def _learns(cfg: CfgNode) -> bool:
    layout = model_layout(cfg)
    return _learns_relations(cfg) or (layout.backbone and not layout.frozen_detector)


def run(
    cfg: CfgNode, *, eval_only: bool = False, resume: bool = False, hooks: Sequence[HookBase] = ()
) -> None:
    """Train and then test, or only test, with a config from `prepare`."""
    # Detectron2's anchor generator calls it in a way that today's torch warns about.
    warnings.filterwarnings("ignore", message="torch.meshgrid")
    logging.getLogger("detectron2.engine.train_loop").addFilter(_not_the_users_fault)
    if eval_only:
        _test(cfg, SceneGraphTrainer.load_model(cfg))
        return

    vocabulary = model_vocabulary(cfg)
    for name in cfg.DATASETS.TEST:  # find a bad test set now, and not after the training
        for mode in cfg.TEST.RELATION_MODES:
            SceneGraphTrainer.build_test_loader(cfg, name, mode, vocabulary)
            SceneGraphTrainer.build_evaluator(cfg, name, mode, vocabulary)
    if not _learns(cfg):
        logger.info("This model has nothing to learn, so it is saved and tested as it starts.")
        model = SceneGraphTrainer.build_model(cfg)
        start_from(model, cfg.MODEL.WEIGHTS, cfg)
        SceneGraphCheckpointer(model, cfg).save("model_final")
        _test(cfg, model)
        return

    trainer = SceneGraphTrainer(cfg)
    trainer.register_hooks(list(hooks))
    trainer.resume_or_load(resume)
    if trainer.start_iter >= trainer.max_iter:
        logger.info("Training has already reached SOLVER.MAX_ITER.")
        _test(cfg, trainer.model)
        return
    try:
        trainer.train()
    except FloatingPointError:
        raise InputError(
            f"training diverged at iteration {trainer.iter}; lower SOLVER.BASE_LR, or turn on "
            "SOLVER.CLIP_GRADIENTS"
        ) from None


def _test(cfg: CfgNode, model: Any) -> None:
    results = SceneGraphTrainer.test(cfg, model)
    if comm.is_main_process():
        verify_results(cfg, results)


def _not_the_users_fault(record: logging.LogRecord) -> bool:
    """Drops the traceback that Detectron2 logs for errors that we report in one line."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, (InputError, FloatingPointError, OSError))
