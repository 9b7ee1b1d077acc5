"""The config that the flags of `sgg-d2 train` ask for."""

import argparse
import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser

from ..config.loading import load_config
from ..data.catalog import load_dataset
from ..engine.launch import launch
from ..engine.output_dir import CONFIG, last_checkpoint_in
from ..engine.planning import plan_run
from ..engine.run import run
from ..model_zoo import config_path
from ..utils.errors import InputError

logger = logging.getLogger(__name__)

_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 10, 300, 60_000


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own data, with or without --config-file").add_argument
    add("--train", metavar="FILE", help="the training set, in any supported format")
    add("--val", metavar="FILE", help="the set to test on")
    add(
        "--detections",
        metavar="FILE",
        action="append",
        help="a detector's boxes for both sets; or give it twice, for --train and for --val",
    )
    add(
        "--out", metavar="DIR", help="OUTPUT_DIR; default: the config's, or output/<--train's name>"
    )


def config_from_flags(args: argparse.Namespace) -> CfgNode:
    """KEY VALUE pairs win over the flags, and those over the config."""
    path = args.config_file
    settings: dict[str, Any] = {}
    if not path:
        path, settings = _default_model(args.train)
        settings["OUTPUT_DIR"] = f"output/{Path(args.train).name.split('.')[0]}"
    elif not Path(path).exists() and (ours := config_path(path.removeprefix("configs/"))).is_file():
        path = ours  # an installed package has them too
    elif args.resume or args.eval_only:
        settings = _of_saved_run(Path(path), args.eval_only)
    settings.update({"DATASETS.TRAIN": (args.train,)} if args.train else {})
    settings.update({"DATASETS.TEST": (args.val,)} if args.val else {})
    settings.update({"OUTPUT_DIR": repr(args.out)} if args.out else {})
    if files := args.detections:
        if len(files) > 2 or not args.train:
            raise InputError("--detections needs --train, and comes once, or twice with --val")
        settings["DATASETS.DETECTION_FILES_TRAIN"] = (files[0],)
        settings["MODEL.ROI_RELATION_HEAD.TRAIN_BOXES"] = "file"
        if args.val:
            settings["DATASETS.DETECTION_FILES_TEST"] = (files[-1],)
            settings["TEST.RELATION_MODES"] = ("sgdet", "predcls")
    cfg = load_config(path, [*(part for item in settings.items() for part in item), *args.opts])
    if not args.config_file and "SOLVER.WARMUP_ITERS" not in args.opts:  # for a shortened run
        cfg.SOLVER.WARMUP_ITERS = min(cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.MAX_ITER // 6)
    expected = args.config_file or args.resume or args.eval_only or args.overwrite
    if not expected and (last := last_checkpoint_in(Path(cfg.OUTPUT_DIR))):
        raise InputError(
            f"{last} is an earlier run's; add --resume or --overwrite, or choose another --out"
        )
    return cfg


def _of_saved_run(config: Path, testing: bool) -> dict[str, Any]:
    """A run's own config stands for that run, wherever its folder is now."""
    if config.name != CONFIG or not (last := last_checkpoint_in(config.parent)):
        return {}
    weights = {"MODEL.WEIGHTS": repr(str(last))} if testing else {}
    return {"OUTPUT_DIR": repr(str(config.parent)), **weights}


def steps_for(cfg: CfgNode, images: int) -> int:
    steps = math.ceil(_EPOCHS * images / cfg.SOLVER.IMS_PER_BATCH)
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)


def _default_model(train: str) -> tuple[Path, dict[str, Any]]:
    """PairTransformer, with appearance if there are pictures."""
    dataset = load_dataset(train)
    if not dataset.vocabulary.predicates:
        raise InputError(f"{dataset.path} has no relations to learn")
    path = config_path("Base-PairTransformer-R18.yaml")
    if not any(x.has_picture for x in dataset):
        where = next((f" (such as {x.image_path})" for x in dataset[:1] if x.image_path), "")
        logger.warning(f"No picture of {train} is there{where}, so the model sees only boxes.")
        path = config_path("Base-PairTransformer.yaml")
    return path, {"SOLVER.MAX_ITER": steps_for(load_config(path), len(dataset))}


def main(argv: Sequence[str], prog: str) -> None:
    parser = default_argument_parser(epilog="docs/training.md has examples.")
    parser.prog = prog
    parser.set_defaults(dist_url=None)
    parser.add_argument("--overwrite", action="store_true", help="keep no earlier results")
    add_data_flags(parser)
    args = parser.parse_args(argv)
    if not (args.config_file or args.train):
        parser.error("give --train and --val, or --config-file")
    try:
        launch(partial(_work, args), args)
    except KeyboardInterrupt:
        hints = [] if args.eval_only else ["add --resume to go on"]
        raise KeyboardInterrupt(*hints) from None


def _work(args: argparse.Namespace) -> None:
    flags = {name: getattr(args, name) for name in ("eval_only", "resume", "overwrite")}
    run(plan_run(config_from_flags(args), weights_given="MODEL.WEIGHTS" in args.opts[::2], **flags))
