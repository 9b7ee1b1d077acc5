"""Finding the dataset behind an entry of DATASETS.TRAIN or DATASETS.TEST."""

from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from ..dataset import SceneGraphDataset
from ..datasets.builtin import BUILTIN_DATASETS, builtin_path, exists, find_file, warn_of_other_size
from ..formats.builder import PackedDataset
from ..graph import SceneGraph
from ..utils.errors import InputError, located
from ..utils.files import StrPath
from ..vocabulary import KINDS, Vocabulary
from .dicts import from_dataset_dict, open_cached, to_dataset_dict

_METADATA_KEYS = ("thing_classes", "predicate_classes", "attribute_classes")


def register_scene_graphs(name: str, path: StrPath) -> None:
    """Put a dataset of any supported format in DatasetCatalog, and its names in MetadataCatalog.

    Its dicts are the standard ones, plus "relations" and each annotation's "attributes".
    """
    dataset = open_cached(Path(path))
    DatasetCatalog.register(name, partial(_load_dicts, name))
    MetadataCatalog.get(name).set(scene_graph_file=str(dataset.path))
    _describe(name, dataset)


def _describe(name: str, dataset: SceneGraphDataset) -> None:
    metadata = MetadataCatalog.get(name)
    for key, kind in zip(_METADATA_KEYS, KINDS):
        if hasattr(metadata, key):  # Metadata refuses to change a value, and files do change
            delattr(metadata, key)
        metadata.set(**{key: list(getattr(dataset.vocabulary, kind))})


def _load_dicts(name: str) -> list[dict[str, Any]]:
    dataset = load_dataset(name)
    return [to_dataset_dict(dataset, index) for index in range(len(dataset))]


def load_dataset(name: str) -> SceneGraphDataset:
    """The dataset of a registered name, or else of a path."""
    if name not in DatasetCatalog:
        if not exists(find_file(name)):
            raise InputError(f"{name}: no dataset has this name, and there is no such file")
        return open_cached(find_file(name))
    path = MetadataCatalog.get(name).get("scene_graph_file")
    if path is None and name not in BUILTIN_DATASETS:
        return _pack_dicts(name)
    dataset = open_cached(Path(path) if path else builtin_path(name))
    if path is None:
        warn_of_other_size(name, len(dataset))
    _describe(name, dataset)
    return dataset


def _pack_dicts(name: str) -> SceneGraphDataset:
    """A dataset that the user registered with DatasetCatalog directly."""
    records = DatasetCatalog.get(name)
    vocabulary = Vocabulary(*(MetadataCatalog.get(name).get(key, ()) for key in _METADATA_KEYS))

    def convert(index: int) -> SceneGraph:
        with located(f"dataset {name}, record {index}"):
            return from_dataset_dict(records[index], vocabulary)

    return PackedDataset(Path(name), vocabulary, map(convert, range(len(records))))


for _name in BUILTIN_DATASETS:
    if _name not in DatasetCatalog:
        DatasetCatalog.register(_name, partial(_load_dicts, _name))
