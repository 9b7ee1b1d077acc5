"""Detect a dataset file's format, and open it with the reader for that format."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..dataset import SceneGraphDataset
from ..formats.coco.reader import is_coco, read_coco, read_coco_results
from ..formats.features.files import open_extracted, vocabulary_beside
from ..formats.features.npz import NpzFiles
from ..formats.features.oscar import OscarRows, is_oscar
from ..formats.gqa import is_gqa, read_gqa
from ..formats.jsonl import JsonLinesDataset
from ..formats.label_map import read_label_map
from ..formats.open_images.reader import read_open_images
from ..formats.open_images.submission import Submission
from ..formats.options import ReadOptions
from ..formats.triplet_csv import read_triplet_csv
from ..formats.tsv.labels import vocabulary_in_use
from ..formats.tsv.reader import TsvDataset, TsvRows
from ..formats.tsv.table import TsvFile
from ..formats.visual_genome.h5 import VgH5Dataset
from ..formats.visual_genome.raw import find_raw_vg_file, read_raw_vg
from ..formats.vrd import is_vrd, read_vrd
from ..formats.yolo import YoloFolder, is_yolo
from ..utils.errors import InputError, located
from ..utils.files import StrPath, open_binary, plain_suffix, read_json, separate_split
from ..utils.yaml_files import read_yaml
from ..vocabulary import Vocabulary
from .builtin import BUILTIN_DATASETS, builtin_path, warn_if_nonstandard_size
from .description import Description

# The extensions of files that hold a whole dataset. A .tsv may hold only images or only labels.
SUFFIXES = (".yaml", ".yml", ".jsonl", ".ndjson", ".json", ".csv", ".h5", ".hdf5")
_EXPECTED = "a .jsonl, .json, .csv, .h5, .yaml or .tsv file in a format listed in docs/formats.md"


def open_dataset(
    path: StrPath, *, vocabulary: Vocabulary | None = None, image_root: StrPath | None = None
) -> SceneGraphDataset:
    """Open ground truth, detections or predictions in any supported format.

    Args:
        path: A file, optionally followed by "#split", or the name of a built-in dataset. The
            format is detected from the file's extension and content.
        vocabulary: If given, the graphs are renumbered to its ids, matched by name. It is
            required for a single .tsv file, which has no label map.
        image_root: The folder that image file names are relative to, if it is not the usual one.
    """
    root = None if image_root is None else Path(image_root).absolute()
    dataset = open_as_stored(Path(path), ReadOptions(fallback=vocabulary, image_root=root))
    return dataset if vocabulary is None else dataset.with_vocabulary(vocabulary)


def open_predictions(
    path: StrPath, ground_truth: SceneGraphDataset, *, any_names: bool = False
) -> SceneGraphDataset:
    """Open predictions or detections, borrowing the ground truth's vocabulary if they have none.

    Args:
        path: The file to open.
        ground_truth: The dataset whose images the file is about.
        any_names: Whether the file may use names that the ground truth does not declare, as a
            detector's file may. Its vocabulary is then the names that it uses.
    """
    path = Path(path)
    suffix = plain_suffix(path)
    options = ReadOptions(any_names=any_names, category_names=ground_truth.category_names)
    # If the ground truth declares no vocabulary, a name that it happens not to use is no error.
    names_must_match = not any_names and (ground_truth.declares_vocabulary or suffix == ".tsv")
    # An Open Images submission (.csv) has only label codes, so it always needs the ground truth.
    if not names_must_match and suffix != ".csv":
        dataset = open_as_stored(path, options)
        # Among detections, only JSON Lines has probability vectors that need the full vocabulary.
        can_borrow = not any_names or isinstance(dataset, JsonLinesDataset)
        if dataset.declares_vocabulary or not can_borrow:
            return dataset
        if ground_truth.vocabulary.union(dataset.vocabulary) != ground_truth.vocabulary:
            return dataset
    return open_as_stored(path, replace(options, fallback=ground_truth.vocabulary))


def open_as_stored(path: Path, options: ReadOptions) -> SceneGraphDataset:
    """Open a dataset with the vocabulary that it stores, or `options.fallback` if it has none."""
    if str(path) in BUILTIN_DATASETS and not path.is_file():
        dataset = open_as_stored(builtin_path(str(path)), options)
        warn_if_nonstandard_size(str(path), len(dataset))
        return dataset
    file, split = separate_split(path)
    options = replace(options, split=split or options.split)
    extracted = open_extracted(file)
    dataset = _open_by_format(file, options) if extracted is None else extracted
    if options.split and not dataset.has_splits:
        raise InputError(f"{file}: this file has no splits, so it has no {options.split!r}")
    dataset.split = dataset.split or options.split
    if split:
        dataset.path = path
    return dataset


def _open_by_format(path: Path, options: ReadOptions) -> SceneGraphDataset:
    if path.is_dir():
        if file := find_raw_vg_file(path):
            return read_raw_vg(file, options)
        if is_yolo(path):
            return YoloFolder(path, options)
    if not path.is_file():
        cause = "this is a folder" if path.is_dir() else "there is no such file"
        raise InputError(f"{path}: {cause}; expected {_EXPECTED}")
    suffix = plain_suffix(path)
    if suffix in (".yaml", ".yml"):
        return _open_yaml(path, options)
    if suffix in (".jsonl", ".ndjson"):
        names = read_label_map(options.names) if options.names else options.fallback
        return JsonLinesDataset(path, names, options.image_root)
    if suffix in (".h5", ".hdf5"):
        return VgH5Dataset(path, options)
    if suffix == ".npz":
        names = vocabulary_beside(path) or options.fallback
        if names is None:
            raise InputError(f"{path}: there is no extract.json beside it; pass vocabulary=")
        return NpzFiles(path, [path], names)
    opener = {".tsv": _open_table, ".csv": _open_csv, ".json": _open_json}.get(suffix)
    dataset = opener(path, options) if opener else None
    if dataset is None:
        raise InputError(f"{path}: unknown format; expected {_EXPECTED}")
    return dataset


def _read_start(path: Path) -> bytes:
    with open_binary(path) as file:
        return file.read(1 << 16)


def _open_yaml(path: Path, options: ReadOptions) -> SceneGraphDataset:
    """Open a YAML file, which is a description if it has a `source`, and else a TSV dataset."""
    entries = read_yaml(path)
    has_source = isinstance(entries, dict) and "source" in entries
    if not has_source or entries.keys() & {"img", "label"}:
        return TsvDataset(path, options.fallback)
    if path.resolve() in options.described_by:
        raise InputError(f"{path}: its source leads back to itself")
    with located(path):
        description = Description.parse(path, entries)
    options = replace(options, described_by=(*options.described_by, path.resolve()))
    return description.apply(partial(open_as_stored, description.source), options)


def _open_table(path: Path, options: ReadOptions) -> SceneGraphDataset:
    table = TsvFile(path)
    names = read_label_map(options.names) if options.names else options.fallback
    if is_oscar(table):
        return OscarRows(table, names)
    if names is None and options.any_names:
        return TsvRows(table, vocabulary_in_use(table, boxes_only=True), boxes_only=True)
    if names is None:
        raise InputError(
            f"{path}: a .tsv file has no label map; open its dataset's .yaml file, or a "
            'description with "names", or pass vocabulary= in Python'
        )
    return TsvRows(table, names)


def _open_csv(path: Path, options: ReadOptions) -> SceneGraphDataset:
    start = _read_start(path)[:4096].lower()
    if b"predictionstring" in start:
        return Submission(path, options.fallback)
    if b"labelname1" in start:
        return read_open_images(path, options)
    return read_triplet_csv(path, options)


def _open_json(path: Path, options: ReadOptions) -> SceneGraphDataset | None:
    """Open a JSON file, or return None if its format is not recognised."""
    start = _read_start(path)
    # A JSON list may be too large to parse twice, so its format is detected from its first bytes.
    if re.match(rb"(\xef\xbb\xbf)?\s*\[", start):
        if re.search(rb'"(objects|relationships)"\s*:', start) or find_raw_vg_file(
            path.parent, path
        ):
            return read_raw_vg(path, options)
        is_empty = not start.strip(b"\xef\xbb\xbf[] \t\r\n")
        return read_coco_results(path, options) if b'"bbox"' in start or is_empty else None
    content = read_json(path)
    if is_coco(content):
        return read_coco(path, content, options.image_root)
    if is_vrd(content):
        return read_vrd(path, content, options.image_root)
    return read_gqa(path, content, options.image_root) if is_gqa(content) else None
