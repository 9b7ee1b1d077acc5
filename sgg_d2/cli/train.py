"""sgg-d2 train, and train_net.py."""

import argparse
from collections.abc import Sequence
from functools import partial

from detectron2.engine import default_argument_parser

from ..engine.defaults import add_data_flags, config_from_flags
from ..engine.launching import launch
from ..engine.planning import plan_run
from ..engine.run import run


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
