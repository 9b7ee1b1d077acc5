"""Writing the paper's TSV datasets and prediction files."""

import re
from base64 import b64encode
from collections.abc import Iterable
from contextlib import ExitStack
from hashlib import blake2b
from pathlib import Path

import orjson
import yaml

from ...dataset import in_one_vocabulary
from ...graph import SceneGraph
from ...utils.errors import InputError
from ...utils.files import StrPath, atomic_write
from ...utils.images import image_size
from ...vocabulary import Vocabulary
from ..label_map import format_label_map
from .labels import format_label


def table_row(key: str, value: bytes) -> bytes:
    if not key or key != key.strip() or re.search("[\t\r\n\ud800-\udfff]", key):
        raise InputError(
            f"the image id {key!r} cannot be a TSV key, which is not empty and has no "
            "tab, line break or surrounding space"
        )
    return b"%s\t%s\n" % (key.encode(), value)


class _TableWriter:
    """A TSV and its .lineidx. Both appear when `stack` closes without an error."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._index = stack.enter_context(atomic_write(path.with_suffix(".lineidx")))
        self._file = stack.enter_context(atomic_write(path))
        self._offset = 0
        self.rows = 0

    def add(self, key: str, value: bytes) -> None:
        self._index.write(b"%d\n" % self._offset)
        self._offset += self._file.write(table_row(key, value))
        self.rows += 1


def write_tsv(
    path: StrPath,
    graphs: Iterable[SceneGraph],
    *,
    vocabulary: Vocabulary | None = None,
    images: bool = True,
) -> None:
    """Write graphs in the paper's format. `vocabulary` defaults to the graphs' own.

    X.tsv gets one row per graph, as predictions and features have. X.yaml gets a whole dataset,
    with X.label.tsv, X.hw.tsv, X.img.tsv and so on beside it; `images=False` leaves out the last.
    """
    path = Path(path)
    if path.suffix.lower() not in (".tsv", ".yaml", ".yml"):
        raise InputError(f"{path}: name a .tsv file for predictions or a .yaml file for a dataset")
    detections = getattr(graphs, "detections", None)
    whole_dataset = path.suffix.lower() != ".tsv"
    vocabulary, graphs = in_one_vocabulary(graphs, vocabulary, repeats=whole_dataset)
    with ExitStack() as stack:
        if not whole_dataset:
            _write_rows(stack, path, graphs)
            return
        # Opened first, so that it appears last: a dataset's YAML never names a missing file.
        description = stack.enter_context(atomic_write(path))
        files = _write_dataset(stack, path, graphs, vocabulary, images)
        if detections is not None:
            files["predictedbbox"] = path.with_suffix(".predictedbbox.tsv")
            _write_rows(stack, files["predictedbbox"], detections)
        names = {key: file.name for key, file in files.items()}
        description.write(yaml.safe_dump(names, allow_unicode=True).encode())


def _label(graph: SceneGraph) -> bytes:
    if graph.normalized:
        raise InputError(f"image {graph.image_id!r}: a TSV holds pixels, not normalised boxes")
    return orjson.dumps(format_label(graph))


def _write_rows(stack: ExitStack, path: Path, graphs: Iterable[SceneGraph]) -> None:
    table = _TableWriter(stack, path)
    for graph in graphs:
        table.add(graph.image_id, _label(graph))


def _write_dataset(
    stack: ExitStack, path: Path, graphs: Iterable[SceneGraph], vocabulary: Vocabulary, images: bool
) -> dict[str, Path]:
    files = {
        "labelmap": path.with_suffix(".labelmap.json"),
        "linelist": path.with_suffix(".linelist.tsv"),
        "label": path.with_suffix(".label.tsv"),
    }
    label_map = orjson.dumps(format_label_map(vocabulary), option=orjson.OPT_INDENT_2)
    stack.enter_context(atomic_write(files["labelmap"])).write(label_map)
    linelist = stack.enter_context(atomic_write(files["linelist"]))
    tables = {"label": _TableWriter(stack, files["label"])}
    seen: dict[str, tuple[int, bytes]] = {}
    for graph in graphs:
        label = _label(graph)
        digest = blake2b(label, digest_size=16).digest()
        row, first_digest = seen.setdefault(graph.image_id, (len(seen), digest))
        if digest != first_digest:
            raise InputError(f"two different graphs have the image id {graph.image_id!r}")
        linelist.write(b"%d\n" % row)
        if row < tables["label"].rows:
            continue  # a repeat, which only the linelist records
        values = {"label": label, **_image_columns(graph, images)}
        for key in values.keys() - tables.keys() if row == 0 else ():
            files[key] = path.with_suffix(f".{key}.tsv")
            tables[key] = _TableWriter(stack, files[key])
        if differing := values.keys() ^ tables.keys():
            lacking = "picture" if "img" in differing else "size"
            raise InputError(f"image {graph.image_id!r}: all images need a {lacking}, or none")
        for key, value in values.items():
            tables[key].add(graph.image_id, value)
    return files


def _image_columns(graph: SceneGraph, images: bool) -> dict[str, bytes]:
    columns = {}
    size = None if graph.width is None else (graph.width, graph.height)
    if images and (graph.image_path or graph.image_loader):
        try:
            data = graph.image_bytes()
        except InputError as error:
            raise InputError(f"{error}; pass images=False to write the labels alone") from None
        columns["img"], size = b64encode(data), size or image_size(data)
    if size is not None:
        columns["hw"] = orjson.dumps([{"height": size[1], "width": size[0]}])
    return columns
