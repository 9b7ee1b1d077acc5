"""File formats. Readers never shift, clip, threshold or drop anything."""

from pathlib import Path

from ..errors import InputError
from ..files import StrPath, plain_suffix, read_json, reading
from ..vocabulary import Vocabulary
from .coco import is_coco, read_coco
from .dataset import SceneGraphDataset
from .extracted import names_beside, open_extracted
from .jsonl import JsonLinesDataset, write_jsonl
from .npz import NpzFiles
from .open_images import read_open_images
from .oscar import OscarRows, is_oscar
from .submission import Submission, write_submission
from .tsv import TsvDataset, TsvRows
from .tsv_table import Table
from .tsv_writer import write_tsv
from .vrd import is_vrd, read_vrd

__all__ = ["SceneGraphDataset", "open_dataset", "write_jsonl", "write_submission", "write_tsv"]

_EXPECTED = (
    "a TSV dataset's .yaml, a .tsv, a .jsonl, a COCO or Stanford VRD .json, an Open Images .csv, "
    "or what sgg-d2 extract wrote"
)


def open_dataset(
    path: StrPath, *, vocabulary: Vocabulary | None = None, image_root: StrPath | None = None
) -> SceneGraphDataset:
    """Open ground truth, detections or predictions in any supported format.

    Args:
        path: the file. Its format is told from its extension and content.
        vocabulary: the ids that the graphs get; names are matched, not numbers. Required for a
            lone .tsv, which has no label map.
        image_root: the folder that image file names are relative to, if it is not the usual one.
    """
    root = None if image_root is None else Path(image_root).absolute()
    dataset = open_as_stored(Path(path), vocabulary, root)
    return dataset if vocabulary is None else dataset.with_vocabulary(vocabulary)


def open_predictions(path: StrPath, truth: SceneGraphDataset) -> SceneGraphDataset:
    """Open a file with its own names or, if it declares none, with those of the ground truth."""
    path = Path(path)
    borrow = truth.declares_vocabulary or plain_suffix(path) in (".tsv", ".csv")
    if not borrow:  # then a name that the truth happens not to use is no error
        own = open_as_stored(path, None)
        if own.declares_vocabulary or truth.vocabulary.union(own.vocabulary) != truth.vocabulary:
            return own
    return open_as_stored(path, truth.vocabulary)


def open_as_stored(
    path: Path, fallback: Vocabulary | None, image_root: Path | None = None
) -> SceneGraphDataset:
    """Open a file with its own vocabulary, or with `fallback` if it has none."""
    if (extracted := open_extracted(path)) is not None:
        return extracted
    if not path.is_file():
        cause = "this is a folder" if path.is_dir() else "there is no such file"
        raise InputError(f"{path}: {cause}; expected {_EXPECTED}")
    suffix = plain_suffix(path)
    if suffix in (".yaml", ".yml"):
        return TsvDataset(path, fallback)
    if suffix in (".jsonl", ".ndjson"):
        return JsonLinesDataset(path, fallback, image_root)
    if suffix == ".tsv":
        return _open_table(Table(path), fallback)
    if suffix == ".npz":
        if (names := names_beside(path) or fallback) is None:
            raise InputError(f"{path}: there is no extract.json beside it; pass vocabulary=")
        return NpzFiles(path, [path], names)
    if suffix == ".csv":
        with reading(path) as file:
            start = file.read(4096).lower()
        if b"predictionstring" in start:
            return Submission(path, fallback)
        if b"labelname1" in start:
            return read_open_images(path, image_root)
    if suffix == ".json":
        content = read_json(path)
        if is_coco(content):
            return read_coco(path, content, image_root)
        if is_vrd(content):
            return read_vrd(path, content, image_root)
    raise InputError(f"{path}: unknown format; expected {_EXPECTED}")


def _open_table(table: Table, fallback: Vocabulary | None) -> SceneGraphDataset:
    if is_oscar(table):
        return OscarRows(table, fallback)
    if fallback is None:
        raise InputError(
            f"{table.path}: a .tsv file has no label map; open its dataset's .yaml file, "
            "or pass vocabulary="
        )
    return TsvRows(table, fallback)
