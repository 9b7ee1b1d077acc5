"""sgg-d2 evaluate."""

import argparse
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from ..dataset import SceneGraphDataset
from ..datasets.open import open_dataset, open_predictions
from ..datasets.runs import files_in
from ..formats.text.json import listing
from ..graph import MODES
from ..metrics import evaluate
from ..metrics.protocols import PROTOCOLS
from ..metrics.report import format_result
from ..utils.errors import InputError, abbreviate, located
from ..utils.files import read_json
from ..utils.system import usable_cores
from .options import seed


def _cutoffs(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description="Score predictions from any codebase.")
    add = parser.add_argument
    add("truth", metavar="GT", help="the ground truth, in any supported format")
    add("predictions", metavar="PREDICTIONS", help="a .jsonl, a .tsv, a submission or a run")
    add("--protocol", choices=PROTOCOLS, help="default: sg-benchmark-vg, or -oi on Open Images")
    add("--mode", choices=MODES, help="what the model was given, if the file does not say")
    add("--k", type=_cutoffs, nargs="+", help="the recalls' cut-offs, such as 20 50 100")
    add("--per-predicate", action="store_true", help="add a table of each predicate's figures")
    add("--train", action="append", metavar="FILE", help="tang: zero-shot is what this set lacks")
    add("--zero-shot", type=Path, metavar="JSON", help="tang: or list [subject, predicate, object]")
    add("--ci", action="store_true", help="add bootstrap 95%% intervals over images")
    add("--seed", type=seed, default=0, help="of the bootstrap; default: 0")
    add(
        "--workers", type=int, help="processes that read a large file; default: one a core, up to 8"
    )
    add("--json", action="store_true", help="print metrics.json's form, alone")
    return parser


def _predictions(source: Path, truth: SceneGraphDataset, mode: str | None) -> SceneGraphDataset:
    """A file, or a run's file of that mode."""
    found = [open_predictions(file, truth) for file in files_in(source)]
    found = [x for x in found if x.mode == mode] or found
    if found[1:]:
        raise InputError(
            f"{source} has {abbreviate([x.mode for x in found])}; choose one with --mode"
        )
    return found[0]


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    truth = open_dataset(args.truth)
    zero_shot = None
    if args.zero_shot:
        content = read_json(args.zero_shot)
        with located(args.zero_shot):
            zero_shot = listing("the file", content)
    result = evaluate(
        truth,
        _predictions(Path(args.predictions), truth, args.mode),
        protocol=args.protocol,
        mode=args.mode,
        k=args.k and list(chain(*args.k)),
        per_predicate=args.per_predicate,
        train=args.train and chain(*map(open_dataset, args.train)),
        zero_shot=zero_shot,
        ci=args.ci,
        seed=args.seed,
        workers=args.workers or min(usable_cores(), 8),
        progress=True,
    )
    print(json.dumps(result, indent=2) if args.json else format_result(result, args.per_predicate))
