"""sgg-d2 extract."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from ..inference.extractor import FeatureExtractor
from ..io.detections import GivenBoxes
from ..io.formats.features import FORMATS, FeatureFiles
from ..io.images import InputImages
from ..modeling.batching import PRECISIONS
from ..runtime.runner import ImageJob, Processes
from ..runtime.writers import FeatureWriter
from ..structures import FIELDS
from ..utils.errors import InputError
from ..utils.files import record_read
from .options import add_job_flags, load_job_plugins, run_in_processes

logger = logging.getLogger(__name__)

_IN_OSCAR = ("features", "attributes")


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog, description="Write the boxes, tags, attributes, triplets and vectors of images."
    )
    add = parser.add_argument
    add("--model", metavar="M", required=True, help="a bundle, a run, a ViT or a timm ResNet")
    add("--out", metavar="PATH", type=Path, required=True, help="a folder, or a .tsv file")
    add("--format", nargs="+", action="extend", choices=FORMATS, help="default: tsv, the paper's")
    add(
        "--fields",
        nargs="*",
        action="extend",
        choices=FIELDS,
        metavar="FIELD",
        help=f"any of {', '.join(FIELDS)}; default: all that the model has, but the last",
    )
    add("--boxes", metavar="FILE", type=Path, help="your own boxes, in any supported format")
    add("--keep-labels", action="store_true", help="take their labels and scores from FILE too")
    add("--precision", choices=PRECISIONS, help="of the arithmetic; default: TEST.PRECISION")
    add_job_flags(parser, overwrite="move an earlier extraction to earlier/")
    return parser


def main(argv: Sequence[str], prog: str) -> None:
    args = _parser(prog).parse_args(argv)
    args.format = [name for name in FORMATS if name in (args.format or ["tsv"])]
    _check_flags(args)
    run_in_processes(_extract, args)


def _extract(args: argparse.Namespace, processes: Processes) -> None:
    settings = {"formats": args.format, **load_job_plugins(args)}
    extractor = FeatureExtractor.from_pretrained(
        args.model, args.overrides, fields=args.fields, precision=args.precision
    )
    if "oscar" in args.format and "features" not in extractor.fields:
        raise InputError("Oscar's files need the field features, which is not among those given")
    if not (extractor.has_detector or args.boxes):
        raise InputError(
            f"{args.model} has no detector; give labelled boxes with --boxes, such as those of "
            "sgg-d2 detect"
        )
    if args.fields is None and "features" not in extractor.fields:
        logger.warning(
            f"{args.model} has no vectors for objects; docs/detect-and-extract.md says which have."
        )
    images = InputImages(args.images)
    keep_labels = args.keep_labels or not extractor.labels_boxes
    classes = extractor.vocabulary if keep_labels else None
    boxes = None
    if args.boxes:
        record_read(args.boxes)
        boxes = GivenBoxes(args.boxes, images.names, classes, extractor.takes_any_classes)
        if extractor.takes_any_classes:
            extractor.add_classes(list(boxes.used))
    else:
        extractor.load_detector()

    files = FeatureFiles(args.out)
    job = ImageJob(extractor, images, boxes, keep_labels, settings, args.batch_size, processes)
    if report := job.run(FeatureWriter(files, args.format, images), args.overwrite):
        written = [x for x in extractor.fields if args.format != ["oscar"] or x in _IN_OSCAR]
        print(f"{args.out}: {', '.join(('boxes', 'tags', *written))} of {report}.")
        report.raise_if_unreadable(f"{files.path('unreadable.tsv')} lists them")


def _check_flags(args: argparse.Namespace) -> None:
    """Raise an InputError at flags that do not go together, before the model is loaded."""
    files = FeatureFiles(args.out)
    if not files.is_folder and args.format != ["tsv"]:
        raise InputError(f"{args.out}: the formats oscar and npz need --out to name a folder")
    if files.is_folder and args.out.suffix.lower() in (".npz", ".npy", ".json", ".jsonl", ".gz"):
        raise InputError(f"{args.out}: --out must name a folder or a .tsv file")
    if args.out.exists() and args.out.is_dir() != files.is_folder:
        raise InputError(f"{args.out} exists, and is a {'file' if files.is_folder else 'folder'}")
    if args.keep_labels and not args.boxes:
        raise InputError("--keep-labels needs --boxes")
    not_in_oscar = [name for name in args.fields or () if name not in _IN_OSCAR]
    if args.format == ["oscar"] and not_in_oscar:
        raise InputError(
            f"Oscar's files have no place for {not_in_oscar[0]}; add the format tsv or npz"
        )
