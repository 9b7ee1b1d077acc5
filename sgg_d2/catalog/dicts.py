"""Converting between SceneGraphs and Detectron2's dataset dicts.

Beyond the standard fields, a dict has "relations", rows of subject index, object index and
predicate id, and each annotation has "attributes", a list of ids. Where boxes are in 0..1 and
the size is unknown, "normalized" is True.
"""

from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathHandler, PathManager
from iopath.common.file_io import g_pathmgr
from torch.utils.data import Dataset

from ..dataset import SceneGraphDataset
from ..datasets.open import open_dataset
from ..graph import SceneGraph
from ..utils.files import separate_split
from ..vocabulary import Vocabulary

_PREFIX = "scene-graphs://"

# iopath's telemetry logs a traceback on every file access unless an optional package is there.
for _manager in (PathManager, g_pathmgr):
    if hasattr(_manager, "set_logging"):
        _manager.set_logging(False)


def open_cached(path: Path) -> SceneGraphDataset:
    """`open_dataset`, once for each state of the file."""
    path = path.absolute()
    file = separate_split(path)[0]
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


def to_dataset_dict(dataset: SceneGraphDataset, index: int) -> dict[str, Any]:
    graph = dataset[index]
    if graph.normalized and graph.width:
        graph = graph.in_pixels()
    record: dict[str, Any] = {
        "image_id": graph.image_id,
        "annotations": [
            {
                "bbox": box,
                "bbox_mode": BoxMode.XYXY_ABS,
                "category_id": label,
                "iscrowd": 0,
                "attributes": graph.attributes[rows, 1].tolist(),
            }
            for box, label, rows in zip(
                graph.boxes.tolist(), graph.labels.tolist(), graph.attribute_rows()
            )
        ],
        "relations": graph.relations.tolist(),
    }
    if graph.image_loader is not None:
        record["file_name"] = embedded_image_name(dataset.path, index)
    elif graph.image_path is not None:
        record["file_name"] = graph.image_path
    if graph.width is not None:
        record.update(width=graph.width, height=graph.height)
    if graph.normalized:
        record["normalized"] = True
    return record


def from_dataset_dict(record: dict[str, Any], vocabulary: Vocabulary) -> SceneGraph:
    annotations = record.get("annotations", [])
    boxes = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in annotations]
    return SceneGraph.from_relations(
        record.get("relations", []),
        vocabulary=vocabulary,
        image_id=record.get("image_id", record.get("file_name", "")),
        image_path=record.get("file_name"),
        width=record.get("width"),
        height=record.get("height"),
        boxes=np.array(boxes),
        labels=[a["category_id"] for a in annotations],
        attributes=[(i, x) for i, a in enumerate(annotations) for x in a.get("attributes", ())],
    )


class DatasetDicts(Dataset):
    """Some rows of a dataset as dicts, made on demand, so that workers share the labels.

    With `detections`, each dict also has "detections": that image's SceneGraph, or None.
    """

    def __init__(
        self, dataset: SceneGraphDataset, rows: list[int], detections: SceneGraphDataset | None
    ) -> None:
        self._dataset, self._rows, self._detections = dataset, np.array(rows), detections

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = to_dataset_dict(self._dataset, int(self._rows[index]))
        if self._detections is not None:
            record["detections"] = self._detections.get(record["image_id"])
        return record

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))
