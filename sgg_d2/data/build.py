"""Data loaders from a config. Labels are read once here, so that bad ones stop a run at once."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from torch.utils.data import ConcatDataset

from ..catalog.datasets import load_dataset
from ..catalog.dicts import DatasetDicts
from ..dataset import SceneGraphDataset
from ..datasets.builtin import find_file
from ..datasets.detections import join_detections
from ..datasets.open import open_predictions
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from ..transforms.renaming import ClassMapper
from ..utils.errors import InputError
from ..utils.images import check_image_size, read_header
from ..utils.orientation import AS_STORED
from ..utils.system import usable_cores
from ..vocabulary import Vocabulary
from .mapper import SceneGraphMapper

logger = logging.getLogger(__name__)


def build_train_loader(cfg: CfgNode, mapper: SceneGraphMapper | None = None) -> Any:
    """Build Detectron2's training loader over DATASETS.TRAIN, whose entries may also be paths.

    It checks every image's labels first, and adds the boxes of DATASETS.DETECTION_FILES_TRAIN.

    Args:
        mapper: By default, `SceneGraphMapper(cfg, True)`.
    """
    train_boxes = cfg.MODEL.ROI_RELATION_HEAD.TRAIN_BOXES if cfg.MODEL.RELATION_ON else None
    if train_boxes == "detector" and not model_layout(cfg).detector:
        raise InputError('this model has no detector; set TRAIN_BOXES to "truth" or "file"')
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty")
    mapper = mapper or SceneGraphMapper(cfg, True)
    parts = []
    for name in cfg.DATASETS.TRAIN:
        dataset = load_dataset(name)
        detections = None
        if train_boxes == "file":
            detections = _load_detections(cfg, "TRAIN", name, dataset, mapper.vocabulary)
        photos = not lacks_photos(cfg, dataset)
        graphs = _checked_classes(dataset, mapper.vocabulary)
        graphs = _checked_pictures(cfg, dataset, graphs, photos)
        counts = np.array([(len(g.boxes), len(g.predicates)) for g in graphs]).reshape(-1, 2)
        rows = np.flatnonzero((counts[:, 0] > 0) | (not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS))
        if not len(rows):
            raise InputError(f"{dataset.path}: there is no image to train on")
        boxes, triplets = counts.sum(axis=0)
        logger.info(f"Training on {name}: {len(rows)} images, {boxes} boxes, {triplets} triplets.")
        parts.append(DatasetDicts(dataset, rows.tolist(), detections, photos))
    return build_detection_train_loader(
        cfg, dataset=ConcatDataset(parts), mapper=mapper, num_workers=_workers(cfg)
    )


def build_test_loader(cfg: CfgNode, name: str, vocabulary: Vocabulary, mode: str) -> Any:
    """Build a loader that yields each image of a dataset once, with what `mode` gives the model."""
    layout = model_layout(cfg)
    mapper = SceneGraphMapper(cfg, False, vocabulary=vocabulary, mode=mode)
    if mode == "sgcls" and not layout.detector:
        raise InputError("sgcls needs a detector to label the boxes, and this model has none")
    dataset = load_dataset(name)
    if not len(dataset):
        raise InputError(f"{dataset.path}: there is no image to test on")
    detections = None
    if mode == "sgdet" and (_detection_file(cfg, "TEST", name) or not layout.detector):
        detections = _load_detections(cfg, "TEST", name, dataset, vocabulary)
    gives_labels = mode in ("predcls", "forced")
    graphs = _checked_classes(dataset, vocabulary) if gives_labels else iter(dataset)
    photos = not lacks_photos(cfg, dataset)
    for _ in _checked_pictures(cfg, dataset, graphs, photos):
        pass
    records = DatasetDicts(dataset, list(dataset.positions.values()), detections, photos)
    workers = _workers(cfg) if layout.reads_pixels else 0
    return build_detection_test_loader(records, mapper=mapper, num_workers=workers)


def lacks_photos(cfg: CfgNode, dataset: SceneGraphDataset) -> bool:
    """Return whether the model would read photos, but will do without since the dataset has none.

    A dataset that has only some of the photos that it names is damaged, and is refused.
    """
    if not model_layout(cfg).optional_pixels or any(map(_has_photo, dataset)):
        return False
    if named := next((graph.image_path for graph in dataset if graph.image_path), None):
        logger.warning(
            f"No photo of {dataset.path} is there (such as {named}), so the model sees only its "
            "names and boxes."
        )
    return True


def _has_photo(graph: SceneGraph) -> bool:
    return graph.has_picture or "://" in (graph.image_path or "")  # PathManager opens URLs


def _workers(cfg: CfgNode) -> int:
    return min(cfg.DATALOADER.NUM_WORKERS, usable_cores())


def _detection_file(cfg: CfgNode, split: str, name: str) -> str | None:
    """Return the detections file that the config names for a "TRAIN" or "TEST" dataset, if any."""
    names = list(cfg.DATASETS[split])
    files = cfg.DATASETS[f"DETECTION_FILES_{split}"]
    if not files or name not in names:
        return None
    if len(files) != len(names):
        raise InputError(f"DATASETS.DETECTION_FILES_{split} needs one file for each dataset")
    return files[names.index(name)]


def _load_detections(
    cfg: CfgNode, split: str, name: str, dataset: SceneGraphDataset, vocabulary: Vocabulary
) -> SceneGraphDataset:
    """Return the dataset's outside detections, under its image ids and in the model's classes."""
    file = _detection_file(cfg, split, name)
    detections = dataset.detections
    if file:
        detections = open_predictions(find_file(file), dataset, any_names=True)
    if detections is None:
        setting = "TRAIN_BOXES truth" if split == "TRAIN" else "TEST.RELATION_MODES predcls"
        raise InputError(
            f"the model needs outside detections for {dataset.path}: name a file in "
            f"DATASETS.DETECTION_FILES_{split}, or use the true boxes ({setting})"
        )
    aliases = cfg.DATASETS.CLASS_ALIASES
    classes = ClassMapper(vocabulary, find_file(aliases) if aliases else None)
    return join_detections(detections, dataset, classes)


def _checked_classes(dataset: SceneGraphDataset, vocabulary: Vocabulary) -> Iterator[SceneGraph]:
    """Yield the dataset's graphs, and raise at one that has a class that the model lacks."""
    is_unknown = dataset.vocabulary.positions_in(vocabulary, "objects") < 0
    for index, graph in enumerate(dataset):
        unknown = graph.labels[is_unknown[graph.labels]]
        if len(unknown):
            name = dataset.vocabulary.objects[unknown.max()]
            raise InputError(
                f"{dataset.place(index)}: the model has no object class {name!r}; it knows those "
                "that its training sets use or declare"
            )
        yield graph


def _checked_pictures(
    cfg: CfgNode, dataset: SceneGraphDataset, graphs: Iterable[SceneGraph], photos: bool
) -> Iterator[SceneGraph]:
    """Yield `graphs`, and raise at one without the picture or the size that the model needs."""
    layout = model_layout(cfg)
    adds_a_pixel = cfg.MODEL.LEGACY_BOX_ARITHMETIC and cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER
    inverted = []
    rotated = []
    for index, graph in enumerate(graphs):
        lacks_size = graph.normalized and graph.width is None
        if lacks_size and adds_a_pixel:
            raise InputError(
                f"{dataset.place(index)}: its boxes are normalised, and the overlap filter of "
                "MODEL.LEGACY_BOX_ARITHMETIC needs pixels; add the photos, or turn that off"
            )
        if (graph.boxes[:, 2:] < graph.boxes[:, :2]).any():
            inverted.append(dataset.place(index))
        names_a_photo = bool(graph.image_path or graph.image_loader)
        reads_pixels = photos and layout.reads_pixels
        reads_pixels &= names_a_photo or not layout.optional_pixels
        if reads_pixels and _check_picture(graph, dataset.place(index)) != AS_STORED:
            rotated.append(graph.image_path)
        yield graph
    if rotated:
        logger.warning(
            f"{rotated[0]}: viewers turn this photo by its EXIF data ({len(rotated)} are like it). "
            "Boxes are taken to be for the pixels as stored; see docs/formats.md."
        )
    if inverted:
        logger.warning(
            f"{inverted[0]}: a box ends before it starts ({len(inverted)} images have one). "
            "Boxes are x1, y1, x2, y2, and not x, y, width, height."
        )


def _check_picture(graph: SceneGraph, place: str) -> int:
    """Raise unless the graph has a picture of the stated size. Return its EXIF orientation."""
    path = graph.image_path
    if not _has_photo(graph):
        lack = f"{path} is missing" if path else "there is none"
        raise InputError(f"{place}: the model needs the picture, and {lack}")
    if graph.normalized and graph.width is None:
        raise InputError(f"{place}: normalised boxes need a width and a height")
    header = read_header(path) if path and not graph.image_loader else None
    if header is None:
        return AS_STORED
    size, orientation = header
    if graph.width and graph.height:
        check_image_size(str(path), size, (graph.width, graph.height))
    return orientation
