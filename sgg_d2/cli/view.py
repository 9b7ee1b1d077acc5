"""sgg-d2 view."""

import argparse
import logging
import os
import socket
import sys
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path

import waitress

from ..datasets.open import open_as_stored, open_dataset
from ..datasets.runs import open_runs
from ..formats.options import ReadOptions
from ..utils.errors import InputError
from ..utils.files import refuse_existing
from ..viewer.app import create_app
from ..viewer.pages import ViewerData
from ..viewer.report import write_report
from .options import positive, seed
from .reporting import add_scoring_flags, metric_set_from_flags

_PORT, _LOOPBACK = 8765, "127.0.0.1"


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog, description="Browse a dataset and predictions, or write them as one HTML file."
    )
    add = parser.add_argument
    add("dataset", metavar="DATASET", type=Path, help="in any supported format")
    add("models", metavar="PREDICTIONS", nargs="*", type=Path, help="a file or a run for each")
    add("--names", nargs="+", help="one for each model; default: from their paths")
    add("--train", action="append", metavar="FILE", help="for the analysis, as in sgg-d2 analyze")
    add_scoring_flags(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default=_LOOPBACK, help="default: %(default)s, this machine alone")
    add("--port", type=seed, help=f"default: {_PORT} if it is free; 0 takes any")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name to answer to")
    add("--no-browser", action="store_true", help="only print the address")
    add = parser.add_argument_group("a report, in place of serving").add_argument
    add("--out", metavar="FILE", type=Path, help="an .html file")
    add("--examples", metavar="N", type=positive, default=8, help="default: %(default)s")
    add("--example", metavar="ID", action="append", default=[], help="or choose each yourself")
    add("--overwrite", action="store_true", help="replace an earlier report")
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    if (args.port is not None or args.allow_host) if args.out else args.example:
        raise InputError("--example is for a report, with --out; --port and --allow-host are not")
    if args.out:
        if args.out.suffix.lower() not in (".html", ".htm") or args.out.is_dir():
            raise InputError(f"{args.out}: name an .html file")
        refuse_existing([args.out], args.overwrite)
    truth = open_as_stored(args.dataset, ReadOptions(any_names=True))
    models = open_runs(truth, args.models, args.mode, args.names)
    train = [open_dataset(file) for file in args.train or ()]
    subject = ViewerData(args.dataset.name, metric_set_from_flags(truth, args), models, train)
    if args.out:
        write_report(subject, args.out, args.examples, args.example)
        print(f"Wrote {args.out}. It holds the examples' photos.")
        return

    listener = _listen(args.host, args.port)
    address, port = listener.getsockname()[:2]
    if address not in (_LOOPBACK, "::1"):
        print(f"{prog}: warning: whoever can reach {address} can read the dataset", file=sys.stderr)
    shown = "localhost" if address in ("0.0.0.0", "::") else args.host
    url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/"
    print(f"Serving {args.dataset} at {url} until Ctrl-C.", flush=True)
    has_desktop = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if has_desktop and not args.no_browser:
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # thumbnails always queue up
    names = [args.host, *args.allow_host, *([socket.gethostname()] * (args.host != _LOOPBACK))]
    waitress.serve(create_app(subject, names), sockets=[listener], _quiet=True)


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _PORT if port is None else port), family=family)
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(host, 0)
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
