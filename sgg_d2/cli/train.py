"""sgg-d2 train, and the steps that train_net.py is made of. Here flags become config values."""

import argparse
import logging
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..catalog import load_dataset
from ..checkpoint.checkpointer import last_whole_checkpoint
from ..config import load_plugins
from ..config.loading import config_from_values, config_path, get_value, read_config, with_values
from ..data.split import TRAIN_SPLITS, VALIDATION_SPLITS, find_split, overlapping_ids, with_split
from ..engine import SceneGraphTrainer
from ..engine.launch import launch
from ..engine.run import Run, TrainerClass
from ..graph.renaming import ClassMapper
from ..graph.scene_graph import SceneGraph
from ..io.warnings import lacks_unrelated_boxes
from ..modeling.relation.predictor import predictor_class
from ..saved import read_model
from ..saved.checkpoint_file import last_checkpoint_in
from ..saved.model import configured_weights
from ..saved.run_files import CONFIG, PREPARED, SECOND_CONFIG, SUMMARIES
from ..utils.errors import InputError, printable_lines
from ..utils.files import read_yaml
from . import report_errors
from .options import add_launch_flags, add_plugins

logger = logging.getLogger(__name__)

_OWN_DATA = "Base-OwnData.yaml"
_HEAD = "MODEL.ROI_RELATION_HEAD"
_OWL_KEYS = ("NAME", "DIM", "TEXT_DIM", "HIDDEN_DIM")  # the starting weights decide these
_SMALL_BOX = 1 / 10  # about two of OWL-ViT's patches
_FRESH_RATE = 0.003
_SEVERAL_PREDICATES = 0.05  # with more of such pairs, two predicates are ranked for each

Main = Callable[[argparse.Namespace], None]


def argument_parser(prog: str | None = None) -> argparse.ArgumentParser:
    """Return a parser of Detectron2's training flags and ours. A script can add its own."""
    # Detectron2's own parser offers LazyConfig, and one fixed port for all of a user's jobs.
    parser = argparse.ArgumentParser(
        prog, description="Train or test a model.", epilog="docs/training.md has examples."
    )
    add = parser.add_argument
    add("--config-file", metavar="FILE", default="", help="a YAML config")
    add("--resume", action="store_true", help="continue from the output folder's last checkpoint")
    add("--eval-only", action="store_true", help="test without training")
    add("--overwrite", action="store_true", help="move an earlier run's files to earlier/")
    add("opts", nargs=argparse.REMAINDER, help="KEY VALUE pairs that override the config")
    add_launch_flags(parser)
    add_plugins(parser)
    add = parser.add_argument_group("your own data, with or without --config-file").add_argument
    add("--train", metavar="FILE", help="the training set, in any supported format")
    add("--val", metavar="FILE", help="the set to validate and test on; default: a fifth of that")
    add(
        "--detections",
        metavar="FILE",
        action="append",
        help="a detector's boxes for both sets; or give it twice, for --train and for --val",
    )
    add(
        "--out", metavar="DIR", help="OUTPUT_DIR; default: the config's, or output/<--train's name>"
    )
    return parser


def config_from_flags(args: argparse.Namespace, defaults: CfgNode | None = None) -> CfgNode:
    """Return the config that the flags ask for.

    KEY VALUE pairs win over flags, and flags win over the config file.

    Args:
        args: What `argument_parser` has parsed.
        defaults: A config with further keys, to start from in place of `default_config()`.
    """
    overrides = _overrides(args)
    source, values, settings = _base_config(args)
    cfg = config_from_values(values, source, args.opts, defaults)

    def updated(cfg: CfgNode, settings: dict[str, Any]) -> CfgNode:
        return with_values(cfg, {key: x for key, x in settings.items() if key not in overrides})

    cfg = updated(cfg, settings)
    cfg = updated(cfg, _flag_settings(args, cfg))
    if not args.config_file and source == config_path(_OWN_DATA):
        cfg = updated(cfg, _own_data_settings(args, cfg))
    cfg.defrost()  # a script may change it further
    # A threshold that the user has set is not chosen.
    chosen = [name for name in cfg.VALIDATION.THRESHOLDS if f"PREDICT.{name}" not in overrides]
    cfg.VALIDATION.THRESHOLDS = chosen
    return cfg


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    return dict(zip(args.opts[::2], args.opts[1::2]))


def _config_file(args: argparse.Namespace) -> Path:
    """Return --config-file. An installed package has our configs too."""
    path = Path(args.config_file)
    shipped = config_path(args.config_file.removeprefix("configs/"))
    return shipped if not path.exists() and shipped.is_file() else path


def _base_config(args: argparse.Namespace) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    """Return the file that the config starts from, its nested values, and settings to go on top."""
    overrides = _overrides(args)
    continues = args.resume or args.eval_only
    if args.config_file:
        path = _config_file(args)
        settings: dict[str, Any] = {}
        last = last_checkpoint_in(path.parent)
        own_name = SECOND_CONFIG if path.with_name(SECOND_CONFIG).exists() else CONFIG
        if last and continues and path.name == own_name:  # it stands for its run
            settings["OUTPUT_DIR"] = str(path.parent)
            settings |= {"MODEL.WEIGHTS": str(last)} if args.eval_only else {}
        return path, read_config(path), settings

    default_folder = f"output/{Path(args.train).absolute().name.split('.')[0]}"
    folder = Path(overrides.get("OUTPUT_DIR") or args.out or default_folder)
    settings = {"OUTPUT_DIR": str(folder)}
    last = last_whole_checkpoint(folder) if continues else None
    weights = (args.eval_only and overrides.get("MODEL.WEIGHTS", "").strip("'\"")) or last
    saved = read_model(weights) if weights else None
    recipe = read_config(config_path(_OWN_DATA))
    if not (saved and saved.config):
        settings |= {"MODEL.WEIGHTS": ""} if args.eval_only else {}
        return config_path(_OWN_DATA), recipe, settings

    # A run is resumed or tested with its own config, and only its data comes from the flags.
    values = saved.config
    if args.eval_only:
        settings["MODEL.WEIGHTS"] = saved.path
        if not args.val and (folder / PREPARED).exists():
            logger.warning("The run's own validation set is tested; for other labels, give --val.")
    elif (folder / PREPARED).exists():
        values["PREPARE"] = recipe["PREPARE"]
        values["VALIDATION"] = recipe["VALIDATION"] | values.get("VALIDATION", {}) | {"DATASET": ""}
        settings["DATASETS.TEST"] = ()
    return saved.config_file, values, settings


def _flag_settings(args: argparse.Namespace, cfg: CfgNode) -> dict[str, Any]:
    """Return the config values that the flags stand for."""
    settings: dict[str, Any] = {}
    holds_out = cfg.PREPARE.ENABLED and cfg.PREPARE.HOLD_OUT
    val = args.val and with_split(args.val, VALIDATION_SPLITS)
    if args.train:
        settings["DATASETS.TRAIN"] = (args.train,)
        if holds_out and not val:
            val = find_split(args.train, VALIDATION_SPLITS)
    if val:
        settings["DATASETS.TEST"] = (val,)
        settings |= {"VALIDATION.DATASET": val} if holds_out else {}
        if cfg.VALIDATION.CALIBRATION_SETS:
            settings["VALIDATION.CALIBRATION_SETS"] = (val,)
    if args.out:
        settings["OUTPUT_DIR"] = args.out
    if files := args.detections:
        if len(files) > 2 or not args.train:
            raise InputError("--detections needs --train, and comes once, or twice with --val")
        settings |= {"DATASETS.DETECTION_FILES_TRAIN": (files[0],), f"{_HEAD}.TRAIN_BOXES": "file"}
        if val or holds_out:
            settings["DATASETS.DETECTION_FILES_TEST"] = (files[-1],)
            settings["TEST.RELATION_MODES"] = ("sgdet", "predcls")
    return settings


def _own_data_settings(args: argparse.Namespace, cfg: CfgNode) -> dict[str, Any]:
    """Return the values that fit configs/Base-OwnData.yaml to the data and the starting weights."""
    dataset = load_dataset(find_split(args.train, TRAIN_SPLITS) or args.train)
    start = configured_weights(cfg)
    settings: dict[str, Any] = {
        "SOLVER.WARMUP_ITERS": min(cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.MAX_ITER // 6)
    }
    counts = [(len(x.pairs), len(x.predicates), len(x.attributes)) for x in dataset]
    pairs, triplets, attributes = map(sum, zip((0, 0, 0), *counts))
    if not any(graph.has_image for graph in dataset):
        example = next((f" (such as {x.image_path})" for x in dataset[:1] if x.image_path), "")
        cause = f"no image of {dataset.path} is there{example}"
        if not triplets:
            raise InputError(f"{cause}, and it has no relations, so there is nothing to learn")
        logger.warning(f"The model learns from names and boxes alone, because {cause}.")
    sides = [_relative_sides(graph) for graph in dataset[:1000] if graph.width]
    if any(map(len, sides)) and np.median(np.concatenate(sides)) < _SMALL_BOX:
        settings["MODEL.OWL.STRETCH"] = True
    if triplets > pairs * (1 + _SEVERAL_PREDICATES):
        settings[f"{_HEAD}.RANKING"] = "top2"
    if not triplets:
        settings |= {"MODEL.RELATION_ON": bool(attributes), "PREDICT.THRESHOLD": 1.0}
        settings["TEST.RELATION_MODES"] = ("sgdet",)
        settings["VALIDATION.METRIC"] = "attributes/pooled_AP" if attributes else "objects/mAP"
    if lacks_unrelated_boxes(dataset):  # its labels would make every score too high
        settings["VALIDATION.CALIBRATE"] = False
    if attributes:
        settings |= {"PREDICT.MIN_DESCRIBED": 0.0, "MODEL.ROI_ATTRIBUTE_HEAD.COMPLETE_LABELS": True}
    has_attributes = attributes or (triplets and start and start.vocabulary.attributes)
    settings["MODEL.ATTRIBUTE_ON"] = (
        bool(has_attributes) and predictor_class(cfg).predicts_attributes
    )
    if start is None:
        settings["SOLVER.BASE_LR"] = _FRESH_RATE
    else:
        # New classes need a high rate, which would undo what the class head knows of others.
        labels = [name for x in dataset[:1000] for name in x.class_names()]
        ids = ClassMapper(start.vocabulary).ids(labels).tolist()
        share_of_new = ids.count(-1) / max(len(ids), 1)
        settings["MODEL.OWL.LR_FACTOR"] = round(1.5 * 7**share_of_new, 1)
        owl = get_value(start.config, "MODEL.OWL", {})
        settings |= {f"MODEL.OWL.{key}": owl[key] for key in _OWL_KEYS if key in owl}
    return settings


def _relative_sides(graph: SceneGraph) -> np.ndarray:
    """Return the square root of each box's area, as a share of the image's long side."""
    boxes = graph.in_pixels().boxes
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(min=0)
    return np.sqrt(areas) / max(graph.width or 1, graph.height or 1)


def _is_explicit(args: argparse.Namespace, key: str) -> bool:
    """Return whether the command line sets `key`, or its config file does and not just a base."""
    if key in _overrides(args):
        return True
    return bool(args.config_file) and get_value(read_yaml(_config_file(args)), key) is not None


def train_or_test(
    cfg: CfgNode, args: argparse.Namespace, trainer_class: TrainerClass = SceneGraphTrainer
) -> None:
    """Train and test, resume, or only test, as the flags ask. Earlier results are kept."""
    if args.val and not (args.eval_only or cfg.PREPARE.ENABLED) and comm.is_main_process():
        _warn_of_overlap(cfg)
    Run(
        trainer_class,
        eval_only=args.eval_only,
        resume=args.resume,
        overwrite=args.overwrite,
        names_weights="MODEL.WEIGHTS" in _overrides(args),
        is_explicit=partial(_is_explicit, args),
        quiet=not (args.config_file or args.eval_only),
    )(cfg)
    summary = Path(cfg.OUTPUT_DIR, SUMMARIES[0])
    if cfg.VALIDATION.SUMMARY and not args.eval_only and comm.is_main_process():
        command = f"sgg-d2 predict IMAGE --model {shlex.quote(cfg.OUTPUT_DIR)}"
        text = summary.read_text("utf-8") if summary.exists() else ""
        print(printable_lines(f"{text}\nTo use the model, run: {command}"))


def _warn_of_overlap(cfg: CfgNode) -> None:
    """Warn if a run that trains on its data as it is will be tested on some of it."""
    train = [find_split(name, TRAIN_SPLITS) or name for name in cfg.DATASETS.TRAIN]
    for name, ids in zip(train, overlapping_ids(train, cfg.DATASETS.TEST)):
        if ids:
            logger.warning(
                f"{len(ids):,} images are in both {name} and --val, such as {min(ids)!r}."
            )


def launch_script(main: Main, parser: argparse.ArgumentParser) -> None:
    """Parse the command line, call `main(args)` in each process, and exit.

    An error that the user can fix is reported in one line.
    """
    sys.exit(report_errors(partial(_launch, main, parser, sys.argv[1:]), parser.prog))


def _launch(main: Main, parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    args = parser.parse_args(argv)
    if not (args.config_file or args.train):
        parser.error("give --train or --config-file")
    try:
        launch(partial(_in_each_process, main, args), args)
    except KeyboardInterrupt as error:
        hints = [] if args.eval_only else ["add --resume to continue"]
        raise type(error)(*hints) from None


def _in_each_process(main: Main, args: argparse.Namespace) -> None:
    load_plugins(args.plugins)
    main(args)


def _train(args: argparse.Namespace) -> None:
    train_or_test(config_from_flags(args), args)


def main(argv: Sequence[str], prog: str) -> None:
    _launch(_train, argument_parser(prog), argv)
