"""sgg-d2 predict."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ..config import load_plugins
from ..datasets.detections import GivenBoxes
from ..datasets.images import InputImages
from ..datasets.open import open_dataset
from ..graph import SceneGraph
from ..inference.job import ImageJob
from ..inference.predictor import SceneGraphPredictor
from ..inference.writers import JsonLinesWriter, holds_a_job, holds_another_job
from ..utils.errors import InputError, printable
from ..utils.outputs import claim_outputs
from ..viewer.draw import FORMATS, MAX_ATTRIBUTES, MIN_ATTRIBUTE_SCORE, draw_scene_graph
from .options import add_overrides, add_plugins

_FILE = "predictions.jsonl"
_DEFAULT_OUT = Path("output/predict")
_PRINTED_AGAIN = 20  # graphs that are printed when a finished job is run again


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog,
        description="Print, save and draw the scene graphs of photos. "
        "After an interruption, the same command goes on.",
    )
    add = parser.add_argument
    add("images", metavar="IMAGES", type=Path, nargs="+", help="files, folders, globs or a dataset")
    add("--model", metavar="M", default="default", help="a bundle, its repo id, or a run")
    add("--out", metavar="DIR", type=Path, help="default: a folder in output/predict/")
    boxes = parser.add_mutually_exclusive_group().add_argument
    boxes("--detector", metavar="NAME", help="a Hugging Face detector, or one of our bundles")
    boxes("--detections", metavar="FILE", type=Path, help="your own boxes, with their classes")
    add("--aliases", metavar="FILE", type=Path, help="other names of the model's classes")
    add(
        "--predicates",
        metavar="PHRASE",
        nargs="+",
        action="extend",
        type=_phrases,
        help="your own predicates, in place of the model's; commas also separate them",
    )
    add(
        "--top-k",
        metavar="N",
        type=int,
        help="the most triplets an image; 0 keeps every pair, overlapping or not",
    )
    add("--threshold", type=float, help="a triplet's lowest score; default: the model's")
    add("--box-threshold", type=float, help="a box's lowest score; default: the model's")
    add("--pictures", choices=(*FORMATS, "none"), default="png", help="default: %(default)s")
    add("--quiet", action="store_true", help="do not print the triplets")
    add_overrides(parser, "change one of the model's settings")
    add("--overwrite", action="store_true", help="replace another job's results in --out")
    add_plugins(parser)
    return parser


def _phrases(argument: str) -> list[str]:
    return [phrase.strip() for phrase in argument.split(",") if phrase.strip()]


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    load_plugins(args.plugins)
    # An earlier run's drawings are no photos, unless they are named as such.
    drawn = [_DEFAULT_OUT, *([args.out / "pictures"] if args.out else [])]
    photos = InputImages(args.images, skipped=drawn)
    boxes = args.detections and GivenBoxes(args.detections, photos.names, None, labelled=True)
    keys = ("detector", "top_k", "threshold", "box_threshold", "aliases")
    options = {key: getattr(args, key) for key in keys}
    if args.predicates is not None:
        options["predicates"] = list(dict.fromkeys(chain(*args.predicates)))
    predictor = SceneGraphPredictor.from_pretrained(args.model, args.overrides, **options)
    if boxes:
        predictor.add_classes(boxes.names)
    else:
        predictor.load_detector()

    job = ImageJob(predictor, photos, boxes, keep_labels=True, settings={"pictures": args.pictures})
    out = args.out or _free_folder(args.images[0], job.fingerprint)
    claim_outputs([out / _FILE], inputs=photos.source_files())
    if args.pictures != "none":
        pictures = [out / "pictures" / _picture_name(key, args.pictures) for key in photos.ids]
        originals = [Path(x.path) for x in photos.names if x.path]
        claim_outputs(pictures, inputs=originals)
        existing = next(filter(Path.exists, pictures), None)
        if existing and not holds_a_job(out / _FILE):
            raise InputError(f"{existing} exists, and is not from predict; choose another --out")
    report = job.run(partial(_Outputs, out, photos, args))
    assert report is not None
    if report.resumed == report.images and not args.quiet:
        for graph in islice(open_dataset(out / _FILE), _PRINTED_AGAIN):
            print(in_words(graph))
    if predictor.classes.unmapped:
        hint = "--aliases can map them"
        print(f"{prog}: warning: {predictor.classes.report()}; {hint}", file=sys.stderr)
    print(f"{out / _FILE}: scene graphs of {report}.")
    if args.pictures != "none" and report.unreadable < report.images:
        only = _picture_name(photos.ids[0], args.pictures) if len(photos) == 1 else ""
        print(f"Drawn in {out / 'pictures' / only}")
    report.raise_if_unreadable(f'their lines in {out / _FILE} say why, under "unreadable"')


def _free_folder(first: Path, job: dict[str, Any]) -> Path:
    """Return a folder named after the first input, which holds no other job's results."""
    stem = re.sub(r"[^\w-]+", "_", first.absolute().stem).strip("_")[:80] or "images"
    folders = (_DEFAULT_OUT / (stem if n == 1 else f"{stem}-{n}") for n in count(1))
    return next(x for x in folders if not holds_another_job(x / _FILE, job))


def _picture_name(image_id: str, kind: str) -> str:
    """Return a safe file name for an image id. A changed id gets a digest, to stay unique."""
    name = re.sub(r"[^\w .-]|^\.", "_", image_id)[:50]
    if name != image_id:
        name += "-" + blake2b(image_id.encode(), digest_size=4).hexdigest()
    return f"{name}.{kind}"


def in_words(graph: SceneGraph) -> str:
    """Return the graph as text for a terminal: the image's name, its triplets and attributes."""
    names = [graph.names.objects[label] for label in graph.labels]
    counts = Counter(names)
    # Where a class repeats, its objects have the numbers that the picture shows.
    labels = [name if counts[name] == 1 else f"{name} {i + 1}" for i, name in enumerate(names)]
    lines = [
        f"  {x.score:.2f}  {labels[x.subject_index]} {x.predicate} {labels[x.object_index]}"
        for x in graph.triplets()
    ]
    if not lines:
        objects = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
        lines = [f"  No relation to show with confidence. Objects: {objects or 'none'}."]
    scores = graph.attribute_scores
    for label, rows in zip(labels, graph.attribute_rows()):
        for row in rows[:MAX_ATTRIBUTES]:
            if scores is not None and scores[row] >= MIN_ATTRIBUTE_SCORE:
                attribute = graph.names.attributes[graph.attributes[row, 1]]
                lines.append(f"  {scores[row]:.2f}  {label} is {attribute}")
    return "\n".join(map(printable, [graph.image_path or graph.image_id, *lines]))


def _print_above_bar(text: str, file: TextIO) -> None:
    """Print above a terminal's progress bar. In a log file the bar is not drawn again."""
    if sys.stderr.isatty():
        tqdm.write(text, file)
    else:
        print(text, file=file, flush=True)


class _Outputs(JsonLinesWriter):
    """Writes each graph as a line, and also draws and prints it."""

    def __init__(
        self, out: Path, photos: InputImages, args: argparse.Namespace, **job: Any
    ) -> None:
        super().__init__(out / _FILE, overwrite=args.overwrite, **job)
        self._out = out
        self._photos = photos
        self._args = args

    def rows(self, index: int, result: SceneGraph | str) -> list[bytes]:
        # The picture is drawn first, so that every image whose line is stored has one.
        if isinstance(result, str):
            _print_above_bar(printable(result), sys.stderr)
        else:
            if self._args.pictures != "none":
                photo = self._photos[index]
                path = self._out / "pictures" / _picture_name(result.image_id, self._args.pictures)
                result.image_loader = photo.read
                draw_scene_graph(result, path, upright=photo.standalone)
                result.image_loader = None
            if not self._args.quiet:
                _print_above_bar(in_words(result), sys.stdout)
        return super().rows(index, result)
