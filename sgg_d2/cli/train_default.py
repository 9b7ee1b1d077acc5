"""sgg-d2 train-default."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from ..config import load_config, load_plugins
from ..config.loading import config_path
from ..datasets.open import open_dataset
from ..engine.run import run_quietly
from ..export.bundle import export_bundle
from ..export.card import card_of, dataset_file_names
from ..formats.jsonl import write_jsonl
from ..inference.detectors import DetectorOptions, load_detector
from ..inference.extractor import FeatureExtractor
from ..modeling.layout import model_layout
from ..saved.model import SHIPPED_MODELS
from ..transforms.renaming import ClassMapper, read_merges, with_merged_predicates
from ..utils.errors import InputError
from .options import add_overrides, add_plugins
from .train import steps_for


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog, description="Train a small model for any detector, like the one that ships."
    )
    add = parser.add_argument
    add("sets", metavar="DATASET", nargs="+", help="training sets; they need no pictures")
    add("--test", metavar="DATASET", nargs="+", default=[], help="sets to score it on")
    add("--out", metavar="DIR", type=Path, required=True, help="gets the run, and bundle/")
    add(
        "--predicates",
        metavar="FILE",
        type=Path,
        default=config_path("Default/predicates.txt"),
        help="lines of a predicate's new name and its old ones; default: ours",
    )
    add_overrides(parser, "change a key of the config")
    add_plugins(parser)
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    load_plugins(args.plugins)
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        raise InputError(f"{args.out} exists; choose a new or an empty folder")
    for key in {"OUTPUT_DIR", "DATASETS.TRAIN", "DATASETS.TEST"} & {*args.overrides[::2]}:
        raise InputError(f"cannot set {key}: the command's own arguments decide it")
    cfg = load_config(config_path(SHIPPED_MODELS["default"]), args.overrides)
    if model_layout(cfg).reads_pixels or not model_layout(cfg).any_classes:
        raise InputError("such a model reads names and no pixels; for any other, use sgg-d2 train")
    merges = read_merges(args.predicates)
    sources = [*args.sets, *args.test]
    datasets = [open_dataset(source) for source in sources]
    merged = [with_merged_predicates(dataset, merges) for dataset in datasets]
    for dataset, (names, _) in zip(datasets, merged):
        if not names.predicates:
            raise InputError(f"{dataset.path} has no relations, or only those that are dropped")
    # Its names go into the bundle, so that predicting does not need the text model.
    detector = load_detector(cfg.PREDICT.DETECTOR, DetectorOptions()).vocabulary.objects

    files: list[str] = []
    for name, (names, graphs) in zip(dataset_file_names(sources), merged):
        name = re.sub(r"\W+", "_", re.sub(r"\.[^#]*", "", name))
        name += f"_{len(files)}" if (args.out / f"data/{name}.jsonl").exists() else ""
        files.append(str(args.out / f"data/{name}.jsonl"))
        write_jsonl(files[-1], graphs, vocabulary=names)
    count = len(args.sets)
    cfg.DATASETS.TRAIN = tuple(files[:count])
    cfg.DATASETS.TEST = tuple(files[count:])
    cfg.OUTPUT_DIR = str(args.out)
    if "SOLVER.MAX_ITER" not in args.overrides:
        cfg.SOLVER.MAX_ITER = steps_for(cfg, sum(map(len, datasets[:count])))
    print(f"Training for {cfg.SOLVER.MAX_ITER:,} steps; the log is in {args.out}.", flush=True)
    run_quietly(cfg)

    extractor = FeatureExtractor.from_pretrained(args.out)
    extractor.add_classes(ClassMapper(extractor.vocabulary).unknown_names(detector))
    card = card_of(extractor.cfg, as_tested=True)
    export_bundle(extractor.model, extractor.cfg, args.out / "bundle", card)
    print(f"{card}\nTry it: sgg-d2 predict PHOTO --model {args.out / 'bundle'}")
