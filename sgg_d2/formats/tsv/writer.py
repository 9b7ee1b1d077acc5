"""Write the paper's TSV datasets and prediction files."""

import re
from base64 import b64encode
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import orjson
import yaml

from ...dataset import unify_vocabulary
from ...graph import SceneGraph
from ...utils.errors import InputError
from ...utils.files import StrPath, atomic_write, digest
from ...utils.images import image_size
from ...vocabulary import Vocabulary
from ..label_map import format_label_map
from .labels import format_label, format_size


def check_tsv_key(image_id: str) -> None:
    """Raise an InputError if an image id could not be read back from a TSV's first column."""
    if not image_id or image_id != image_id.strip() or re.search("[\t\r\n\ud800-\udfff]", image_id):
        raise InputError(
            f"the image id {image_id!r} cannot be a TSV key; a key must not be empty, hold a tab "
            "or a line break, or start or end with a space"
        )


def tsv_row(image_id: str, value: bytes) -> bytes:
    """Return a TSV line that holds `image_id` and `value`."""
    check_tsv_key(image_id)
    return b"%s\t%s\n" % (image_id.encode(), value)


class _TsvWriter:
    """Writes a TSV and its .lineidx. Both appear when `stack` closes without an error."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._index = stack.enter_context(atomic_write(path.with_suffix(".lineidx")))
        self._file = stack.enter_context(atomic_write(path))
        self._offset = 0

    def add(self, image_id: str, value: bytes) -> None:
        self._index.write(b"%d\n" % self._offset)
        self._offset += self._file.write(tsv_row(image_id, value))


def write_tsv(
    path: StrPath,
    graphs: Iterable[SceneGraph],
    *,
    vocabulary: Vocabulary | None = None,
    images: bool = True,
) -> None:
    """Write graphs in the paper's TSV format.

    Args:
        path: X.tsv gets one row per graph, as for predictions and features. X.yaml gets a whole
            dataset, with X.label.tsv, X.hw.tsv, X.img.tsv and so on beside it.
        graphs: A dataset, or any iterable of graphs. Boxes must be in pixels.
        vocabulary: The names to use. Defaults to the vocabulary of the graphs.
        images: If False, a dataset is written without X.img.tsv.
    """
    path = Path(path)
    if path.suffix.lower() not in (".tsv", ".yaml", ".yml"):
        raise InputError(f"{path}: name a .tsv file for predictions or a .yaml file for a dataset")
    detections = getattr(graphs, "detections", None)
    whole_dataset = path.suffix.lower() != ".tsv"
    vocabulary, graphs = unify_vocabulary(graphs, vocabulary, repeats=whole_dataset)
    with ExitStack() as stack:
        if not whole_dataset:
            _write_rows(stack, path, graphs)
            return
        # The YAML file is opened first so that it appears last, and never names a missing file.
        yaml_file = stack.enter_context(atomic_write(path))
        files = _write_dataset(stack, path, graphs, vocabulary, images)
        if detections is not None:
            files["predictedbbox"] = path.with_suffix(".predictedbbox.tsv")
            _write_rows(stack, files["predictedbbox"], detections)
        names = {key: file.name for key, file in files.items()}
        yaml_file.write(yaml.safe_dump(names, allow_unicode=True).encode())


def _label_column(graph: SceneGraph) -> bytes:
    if graph.normalized:
        raise InputError(f"image {graph.image_id!r}: a TSV holds pixels, not normalised boxes")
    return orjson.dumps(format_label(graph))


def _write_rows(stack: ExitStack, path: Path, graphs: Iterable[SceneGraph]) -> None:
    writer = _TsvWriter(stack, path)
    for graph in graphs:
        writer.add(graph.image_id, _label_column(graph))


def _write_dataset(
    stack: ExitStack, path: Path, graphs: Iterable[SceneGraph], vocabulary: Vocabulary, images: bool
) -> dict[str, Path]:
    """Write the files beside the YAML file `path`, and return them by their key in it."""
    files = {
        "labelmap": path.with_suffix(".labelmap.json"),
        "linelist": path.with_suffix(".linelist.tsv"),
        "label": path.with_suffix(".label.tsv"),
    }
    label_map = orjson.dumps(format_label_map(vocabulary), option=orjson.OPT_INDENT_2)
    stack.enter_context(atomic_write(files["labelmap"])).write(label_map)
    linelist = stack.enter_context(atomic_write(files["linelist"]))
    writers = {"label": _TsvWriter(stack, files["label"])}
    written: dict[str, tuple[int, str]] = {}  # each image's row, and the digest of its label
    for graph in graphs:
        label = _label_column(graph)
        label_digest = digest([label])
        is_repeat = graph.image_id in written
        row, first_digest = written.setdefault(graph.image_id, (len(written), label_digest))
        if label_digest != first_digest:
            raise InputError(f"two different graphs have the image id {graph.image_id!r}")
        linelist.write(b"%d\n" % row)
        if is_repeat:
            continue  # Only the linelist records a repeat.
        values = {"label": label, **_image_columns(graph, images)}
        if row == 0:  # The first image decides whether there is an "img" and an "hw" TSV.
            for key in values.keys() - writers.keys():
                files[key] = path.with_suffix(f".{key}.tsv")
                writers[key] = _TsvWriter(stack, files[key])
        if differing := values.keys() ^ writers.keys():
            lacking = "picture" if "img" in differing else "size"
            raise InputError(
                f"image {graph.image_id!r}: either all images must have a {lacking}, or none"
            )
        for key, value in values.items():
            writers[key].add(graph.image_id, value)
    return files


def _image_columns(graph: SceneGraph, images: bool) -> dict[str, bytes]:
    """Return a graph's values for the "img" and "hw" TSVs, as far as it has them."""
    columns = {}
    size = None if graph.width is None else (graph.width, graph.height)
    if images and (graph.image_path or graph.image_loader):
        try:
            data = graph.image_bytes()
        except InputError as error:
            raise InputError(f"{error}; pass images=False to write the labels alone") from None
        columns["img"] = b64encode(data)
        size = size or image_size(data)
    if size is not None:
        columns["hw"] = orjson.dumps(format_size(*size))
    return columns
