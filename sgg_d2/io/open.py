"""Detect a dataset file's format, and open it with the reader for that format."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ..graph.dataset import SceneGraphDataset
from ..graph.vocabulary import Vocabulary
from ..utils.errors import InputError, abbreviate, check_choice, is_collecting_problems, taken_for
from ..utils.files import StrPath, plain_suffix, separate_split
from .builtin import BUILTIN_DATASETS, builtin_path, warn_if_nonstandard_size
from .description import is_description, open_description
from .formats import EXPECTED, FORMATS, detect_format, unknown_format_error
from .formats.base import ReadOptions
from .formats.jsonl import JsonLinesDataset
from .joining import on_images_of
from .outputs import is_output_folder, predictions_by_test
from .warnings import warn_of_likely_mistakes

# The extensions of files that hold a whole dataset. A .tsv may hold only images or only labels.
SUFFIXES = (".yaml", ".yml", ".jsonl", ".ndjson", ".json", ".csv", ".h5", ".hdf5")
_SEARCH_DEPTH = 3


def open_dataset(
    path: StrPath,
    *,
    vocabulary: Vocabulary | None = None,
    image_root: StrPath | None = None,
    format: str | None = None,
) -> SceneGraphDataset:
    """Open ground truth, detections or predictions in any supported format.

    Args:
        path: A file, or a folder with one dataset, optionally followed by "#split", or the name
            of a built-in dataset.
        vocabulary: If given, the graphs are renumbered to its ids, matched by name. It is
            required for a single .tsv file, which has no label map.
        image_root: The folder that image file names are relative to, if it is not the usual one.
        format: The name of the file's format, as docs/formats.md lists them. By default it is
            detected from the file's extension and content.
    """
    root = None if image_root is None else Path(image_root).absolute()
    dataset = open_as_stored(Path(path), ReadOptions(format, vocabulary, image_root=root))
    return dataset if vocabulary is None else dataset.with_vocabulary(vocabulary)


def open_predictions(
    path: StrPath, ground_truth: SceneGraphDataset, *, any_names: bool = False
) -> SceneGraphDataset:
    """Open predictions or detections, under the ground truth's image ids.

    They borrow its vocabulary if they have none.

    Args:
        path: The file to open.
        ground_truth: The dataset whose images the file is about.
        any_names: Whether the file may use names that the ground truth does not declare, as a
            detector's file may. Its vocabulary is then the names that it uses.
    """
    return on_images_of(ground_truth, _open_with_names_of(Path(path), ground_truth, any_names))


def _open_with_names_of(
    path: Path, ground_truth: SceneGraphDataset, any_names: bool
) -> SceneGraphDataset:
    suffix = plain_suffix(path)
    options = ReadOptions(any_names=any_names, truth=ground_truth)
    # If the ground truth declares no vocabulary, a name that it happens not to use is no error.
    names_must_match = not any_names and (ground_truth.declares_vocabulary or suffix == ".tsv")
    # An Open Images submission (.csv) has only label codes, so it always needs the ground truth.
    if not names_must_match and suffix != ".csv":
        dataset = open_as_stored(path, options)
        # Among detections, only JSON Lines has probability vectors that need the full vocabulary.
        can_borrow = isinstance(dataset, JsonLinesDataset) or not (any_names or suffix == ".json")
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
    dataset = _read(file, options)
    if options.split and not dataset.has_splits:
        raise InputError(f"{file}: this file has no splits, so it has no {options.split!r}")
    dataset.split = dataset.split or options.split
    if split:
        dataset.path = Path(f"{dataset.path}#{split}")
    # `check` lists these as problems, and a description may fix what its source has.
    if not (options.described_by or is_collecting_problems()):
        warn_of_likely_mistakes(dataset)
    return dataset


def _read(path: Path, options: ReadOptions) -> SceneGraphDataset:
    name = options.format
    if name is not None:
        check_choice("the format", name, FORMATS)
    elif is_description(path):
        return open_description(path, options, open_as_stored)
    # `extract --out X.tsv` need not have written X.tsv itself.
    if not (path.exists() or FORMATS["features"].sniff(path)):
        raise InputError(f"{path}: there is no such file; expected {EXPECTED}")
    # A run's own JSON files are no dataset, and its metrics.json is not even one JSON value.
    if not is_output_folder(path) or FORMATS["features"].sniff(path):
        name = name or detect_format(path)
    if path.is_dir() and (name is None or (name != "features" and is_output_folder(path))):
        return _read(_only_dataset_in(path), options)
    # These readers can say what is wrong with a file that no sniffer accepts.
    name = name or {".csv": "csv", ".yaml": "tsv", ".yml": "tsv"}.get(plain_suffix(path))
    if name is None:
        raise unknown_format_error(path)
    with taken_for(FORMATS[name].title):
        return FORMATS[name].read(path, options)


def _only_dataset_in(folder: Path) -> Path:
    """Return the predictions of an output folder, or else the one dataset in a folder."""
    files = [file for files in predictions_by_test(folder).values() for file in files]
    if not is_output_folder(folder):
        files = list(dict.fromkeys([*files, *islice(_datasets_in(folder, _SEARCH_DEPTH), 20)]))
    if not files:
        raise InputError(f"{folder}: this folder holds no dataset; expected {EXPECTED}")
    if len(files) > 1:
        raise InputError(f"{folder} holds several datasets; name one of {abbreviate(files, 8)}")
    return files[0]


def _datasets_in(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the datasets in a folder and in its subfolders, down to `depth` levels."""
    paths = sorted(x for x in folder.iterdir() if not x.name.startswith((".", "__MACOSX")))
    files = [x for x in paths if plain_suffix(x) in SUFFIXES and _may_be_dataset(x)]
    yield from files
    if any(file.name == "data.yaml" for file in files):
        return  # YOLO's data.yaml stands for its folders of labels.
    for path in filter(Path.is_dir, paths):
        if _may_be_dataset(path):
            yield path
        elif depth > 1:
            yield from _datasets_in(path, depth - 1)


def _may_be_dataset(path: Path) -> bool:
    try:
        return is_description(path) or detect_format(path) is not None
    except InputError:  # If a damaged file were passed over, another could be opened in its place.
        return True
