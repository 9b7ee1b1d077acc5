"""Lets Detectron2's PathManager open images that are stored inside a dataset's own files."""

from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

from detectron2.utils.file_io import PathHandler, PathManager
from iopath.common.file_io import g_pathmgr

from ..formats import SceneGraphDataset, open_dataset
from ..formats.options import split_off

_PREFIX = "scene-graphs://"

# iopath's telemetry logs a traceback on every file access unless an optional package is there.
for _manager in (PathManager, g_pathmgr):
    if hasattr(_manager, "set_logging"):
        _manager.set_logging(False)


def open_cached(path: Path) -> SceneGraphDataset:
    """`open_dataset`, once for each state of the file."""
    path = path.absolute()
    file = split_off(path)[0]
    return _open(path, file.stat().st_mtime_ns if file.exists() else 0)


@lru_cache(maxsize=16)
def _open(path: Path, modified: int) -> SceneGraphDataset:
    return open_dataset(path)


def embedded_image_name(dataset_path: Path, index: int) -> str:
    return f"{_PREFIX}{dataset_path.absolute()}#{index}"


class _EmbeddedImages(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [_PREFIX]

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> BytesIO:
        dataset, _, index = path.removeprefix(_PREFIX).rpartition("#")
        return BytesIO(open_cached(Path(dataset))[int(index)].image_bytes())


PathManager.register_handler(_EmbeddedImages())
