"""sgg-d2 predict."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path

from .. import __version__
from ..inference.predictor import PredictOptions, SceneGraphPredictor
from ..io.detections import GivenBoxes
from ..io.images import InputImages
from ..io.outputs import PICTURES
from ..runtime.runner import Chunks, ImageJob, JobReport, Processes, digest_images
from ..utils.errors import InputError, printable
from ..utils.files import digest
from ..utils.outputs import EARLIER
from .options import (
    add_job_flags,
    add_phrases,
    from_flags,
    load_job_plugins,
    positive,
    run_in_processes,
)
from .predict_outputs import EVENTS, PRINTED_FORMS, PredictWriter

_DEFAULT_OUT = Path("output/predict")
_SHIPPED_MODELS = Path(__file__).parents[1] / "model_zoo/bundles"
# Every other flag is taken to change the results. The images are compared by their content.
_FLAGS_WITHOUT_EFFECT = {
    *("images", "out", "overwrite", "print", "quiet", "batch_size"),
    *("num_gpus", "num_machines", "machine_rank", "dist_url"),
}


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog, description="Print, save and draw the scene graphs of images and videos."
    )
    add = parser.add_argument
    add(
        "--model",
        metavar="M",
        default="default",
        help="a bundle, its repo id, a run or an .onnx file",
    )
    add("--out", metavar="DIR", type=Path, help="default: a folder in output/predict/")
    boxes = parser.add_mutually_exclusive_group().add_argument
    boxes("--detector", metavar="NAME", help="a Hugging Face detector, or one of our bundles")
    boxes("--detections", metavar="FILE", type=Path, help="your own boxes, with their classes")
    add("--aliases", metavar="FILE", type=Path, help="other names of the model's classes")
    add_phrases(parser, "--classes", "NAME", "your own classes; +NAME adds one to the model's")
    add_phrases(parser, "--predicates", "PHRASE", "your own predicates, in place of the model's")
    add(
        "--top-k",
        metavar="N",
        type=int,
        help="the most triplets of an image; 0 keeps all that reach the threshold",
    )
    add("--threshold", type=float, help="a triplet's lowest score; default: the model's")
    add("--box-threshold", type=float, help="a box's lowest score; default: the model's")
    add("--pictures", choices=("png", "svg", "none"), default="png", help="default: %(default)s")
    add("--every", metavar="N", type=positive, help="of a video, take every Nth frame; default: 1")
    printing = parser.add_mutually_exclusive_group().add_argument
    printing(
        "--print",
        choices=PRINTED_FORMS,
        default="scores",
        help="triplets with their scores (the default), text for a prompt, or a line of JSON",
    )
    printing("--quiet", action="store_true", help="do not print the graphs")
    add_job_flags(parser, overwrite="move earlier results in --out to earlier/")
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    from_flags(PredictOptions, args)  # checks them before any work
    if args.classes and args.detections:
        raise InputError("--classes is for a detector, and --detections takes the place of one")
    run_in_processes(_predict, args)


def _predict(args: argparse.Namespace, processes: Processes) -> None:
    # A search of a folder must not take an earlier run's visualizations for inputs.
    own_folders = [args.out / PICTURES, args.out / EARLIER] if args.out else []
    images = InputImages(args.images, [_DEFAULT_OUT, *own_folders], args.every or 1)
    if args.every and not images.videos:
        raise InputError("--every is for a video, and none is among the inputs")
    images_digest = digest_images(images, processes)
    command = _digest_command(args, images_digest)

    # A job's manifest needs the model, which takes seconds to load. Its command does not.
    for writer in _writers(args, images):
        if args.overwrite or not writer.out.exists():
            break
        is_finished = (writer.finished_job() or {}).get("command") == command
        if is_finished and not Chunks(writer.path, 0).folder.exists():
            if processes.is_main:
                unreadable = writer.count_unreadable()
                _report(args, writer, JobReport(len(images), len(images), unreadable))
            return

    boxes = args.detections and GivenBoxes(args.detections, images.names, None, labelled=True)
    settings = {"pictures": args.pictures, "events": bool(images.videos), **load_job_plugins(args)}
    predictor = _load_predictor(args, boxes)
    if _command_decides_results(args, predictor):
        settings["command"] = command
    job = ImageJob(
        predictor, images, boxes, True, settings, args.batch_size, processes, images_digest
    )
    writer = next(x for x in _writers(args, images) if args.out or not job.conflict(x))
    report = job.run(writer, args.overwrite)
    if predictor.classes.unmapped:
        print(f"warning: {predictor.classes.report()}; --aliases can map them", file=sys.stderr)
    if report:
        _report(args, writer, report)


def _writers(args: argparse.Namespace, images: InputImages) -> Iterator[PredictWriter]:
    """Yield a writer for --out, or else for each of the folders named after the first input."""
    stem = re.sub(r"[^\w-]+", "_", args.images[0].absolute().stem).strip("_")[:80] or "images"
    numbered = (_DEFAULT_OUT / (stem if n == 1 else f"{stem}-{n}") for n in count(1))
    for out in [args.out] if args.out else numbered:
        yield PredictWriter(out, images, args.pictures, None if args.quiet else args.print)


def _load_predictor(args: argparse.Namespace, boxes: GivenBoxes | None) -> SceneGraphPredictor:
    options = asdict(from_flags(PredictOptions, args))
    predictor = SceneGraphPredictor.from_pretrained(args.model, args.overrides, **options)
    if boxes:
        predictor.add_classes(boxes.names)
    else:
        predictor.load_detector()
    return predictor


def _named_paths(args: argparse.Namespace) -> list[Path]:
    """Return the files and folders that the flags name as the model or its parts."""
    names = [args.model, _SHIPPED_MODELS / args.model, args.detector, args.aliases]
    return [path.resolve() for x in names if x and (path := Path(x).expanduser()).exists()]


def _digest_command(args: argparse.Namespace, images_digest: str) -> str:
    """Return a digest of the flags, the images, and the sizes and times of the model's files."""
    flags = {key: value for key, value in vars(args).items() if key not in _FLAGS_WITHOUT_EFFECT}
    files = [x for path in _named_paths(args) for x in (path, *path.rglob("*")) if x.is_file()]
    stamps = sorted((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files)
    return digest([ascii([__version__, flags, images_digest, stamps]).encode()])


def _command_decides_results(args: argparse.Namespace, predictor: SceneGraphPredictor) -> bool:
    """Return whether `_digest_command` covers every file that the results depend on."""
    named = _named_paths(args)
    sources = [path.resolve() for path in predictor.source_paths() if path.exists()]
    is_covered = all(any(map(source.is_relative_to, named)) for source in sources)
    # A plug-in can read anything, and a file of boxes can name other files.
    return is_covered and not (args.plugins or args.detections)


def _report(args: argparse.Namespace, writer: PredictWriter, report: JobReport) -> None:
    """Say where the outputs are, and raise an InputError if any image could not be read."""
    if not writer.has_written:
        writer.print_finished()
    notes = sys.stdout if args.print == "scores" else sys.stderr
    print(f"{writer.path}: scene graphs of {report}.", file=notes)
    if writer.images.videos:
        print(f"{writer.out / EVENTS}: the events of the videos.", file=notes)
    folder = writer.out / PICTURES
    if args.pictures != "none" and (drawn := list(islice(folder.glob("*"), 2))):
        print(f"Drawn in {printable(str(drawn[0] if len(drawn) == 1 else folder))}", file=notes)
    report.raise_if_unreadable(f'their lines in {writer.path} say why, under "unreadable"')
