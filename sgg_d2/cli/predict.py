"""sgg-d2 predict."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ..datasets.detections import GivenBoxes
from ..datasets.images import Photos
from ..datasets.open import open_dataset
from ..graph import SceneGraph
from ..inference.job import ImageJob
from ..inference.journal import partial_path
from ..inference.predictor import SceneGraphPredictor
from ..inference.writers import JsonLinesWriter, holds_another_job
from ..utils.errors import printable
from ..utils.files import refuse_existing, refuse_replacing
from ..viewer.draw import FORMATS, draw_scene_graph
from .options import add_overrides

_FILE, _DEFAULT_OUT = "predictions.jsonl", Path("output/predict")
_PRINTED_AGAIN = 20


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
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    # An earlier run's drawings are no photos, unless they are named as such.
    drawn = [_DEFAULT_OUT, *([args.out / "pictures"] if args.out else [])]
    photos = Photos(args.images, skipped=drawn)
    boxes = args.detections and GivenBoxes(args.detections, photos.names, None, labelled=True)
    keys = ("detector", "top_k", "threshold", "box_threshold", "aliases")
    options = {key: getattr(args, key) for key in keys}
    predictor = SceneGraphPredictor.from_pretrained(args.model, args.overrides, **options)
    if boxes:
        predictor._expect(boxes.names)
    else:
        predictor._load_detector()

    job = ImageJob(predictor, photos, boxes, keep_labels=True, more={"pictures": args.pictures})
    out = args.out or _free_folder(args.images[0], job.identity)
    refuse_replacing([out / _FILE], [*photos.source_files(), *filter(None, [args.detections])])
    if args.pictures != "none":
        pictures = [out / "pictures" / _picture_name(key, args.pictures) for key in photos.ids]
        refuse_replacing(pictures, [Path(x.path) for x in photos.names if x.path])
        if not any(x.exists() for x in (out / _FILE, partial_path(out / _FILE))):
            refuse_existing(pictures, args.overwrite)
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
    """Named after the first input. Another job's results are left alone."""
    stem = re.sub(r"[^\w-]+", "_", first.absolute().stem).strip("_")[:80] or "images"
    folders = (_DEFAULT_OUT / (stem if n == 1 else f"{stem}-{n}") for n in count(1))
    return next(x for x in folders if not holds_another_job(x / _FILE, job))


def _picture_name(image_id: str, kind: str) -> str:
    """An id may hold anything. One that had to change gets a digest, so that no two meet."""
    name = re.sub(r"[^\w .-]|^\.", "_", image_id)[:50]
    if name != image_id:
        name += "-" + blake2b(image_id.encode(), digest_size=4).hexdigest()
    return f"{name}.{kind}"


def in_words(graph: SceneGraph) -> str:
    names = [graph.names.objects[label] for label in graph.labels]
    counts = Counter(names)
    # Where a class repeats, its objects have the numbers that the picture shows.
    called = [name if counts[name] == 1 else f"{name} {i + 1}" for i, name in enumerate(names)]
    lines = [
        f"  {x.score:.2f}  {called[x.subject_index]} {x.predicate} {called[x.object_index]}"
        for x in graph.triplets()
    ]
    if not lines:
        found = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
        lines = [f"  No relation to show with confidence. Objects: {found or 'none'}."]
    return "\n".join(map(printable, [graph.image_path or graph.image_id, *lines]))


def _say(text: str, file: TextIO) -> None:
    """Above the progress bar of a terminal. Drawing that again would fill a log file."""
    if sys.stderr.isatty():
        tqdm.write(text, file)
    else:
        print(text, file=file, flush=True)


class _Outputs(JsonLinesWriter):
    def __init__(self, out: Path, photos: Photos, args: argparse.Namespace, **about: Any) -> None:
        super().__init__(out / _FILE, overwrite=args.overwrite, **about)
        self._out, self._photos, self._args = out, photos, args

    def rows(self, index: int, result: SceneGraph | str) -> list[bytes]:
        """The picture comes first, so that an image whose line is stored has one."""
        if isinstance(result, str):
            _say(printable(result), sys.stderr)
        else:
            if self._args.pictures != "none":
                photo, name = self._photos[index], self._args.pictures
                path = self._out / "pictures" / _picture_name(result.image_id, name)
                result.image_loader = photo.read
                draw_scene_graph(result, path, upright=photo.standalone)
                result.image_loader = None
            if not self._args.quiet:
                _say(in_words(result), sys.stdout)
        return super().rows(index, result)
