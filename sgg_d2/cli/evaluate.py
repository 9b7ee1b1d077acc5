"""sgg-d2 evaluate."""

import argparse
import json
from collections.abc import Sequence

from ..formats import open_dataset, open_predictions
from ..graph import MODES
from ..metrics import evaluate
from ..metrics.report import format_result
from ..metrics.scorer import DEFAULT_PROTOCOL, PROTOCOLS


def main(argv: Sequence[str], prog: str) -> None:
    parser = argparse.ArgumentParser(prog, description="Score predictions from any codebase.")
    parser.add_argument("truth", metavar="GT", help="the ground truth, in any supported format")
    parser.add_argument("predictions", metavar="PREDICTIONS", help="a .jsonl or .tsv file")
    parser.add_argument("--protocol", choices=PROTOCOLS, help=f"default: {DEFAULT_PROTOCOL}")
    parser.add_argument(
        "--mode", choices=MODES, help="what the model was given, if the file does not say"
    )
    parser.add_argument("--json", action="store_true", help="print metrics.json's form, alone")
    args = parser.parse_args(argv)

    truth = open_dataset(args.truth)
    predictions = open_predictions(args.predictions, truth)
    result = evaluate(truth, predictions, protocol=args.protocol, mode=args.mode, progress=True)
    print(json.dumps(result, indent=2) if args.json else format_result(result))
