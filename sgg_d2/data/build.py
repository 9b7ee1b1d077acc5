"""Data loaders from a config. Labels are read once here, so that bad ones stop a run at once."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from torch.utils.data import ConcatDataset

from ..dataset import SceneGraphDataset
from ..datasets.builtin import find_file
from ..datasets.detections import join_detections, open_detections
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from ..transforms.renaming import ClassMapper
from ..utils.errors import InputError
from ..utils.images import check_size, read_header
from ..utils.orientation import AS_STORED
from ..utils.system import usable_cores
from ..vocabulary import Vocabulary
from .catalog import load_dataset
from .dicts import DatasetDicts
from .mapper import SceneGraphMapper

logger = logging.getLogger(__name__)


def _numbered_for(dataset: SceneGraphDataset, vocabulary: Vocabulary) -> SceneGraphDataset:
    """The dataset with the model's ids, and higher ones for names that the model lacks."""
    return dataset.with_vocabulary(vocabulary.union(dataset.vocabulary))


def _checked(dataset: SceneGraphDataset, vocabulary: Vocabulary) -> Iterator[SceneGraph]:
    """The graphs of a dataset from `_numbered_for`, whose classes the model must know."""
    for index, graph in enumerate(dataset):
        if (label := graph.labels.max(initial=-1)) >= len(vocabulary.objects):
            name = dataset.vocabulary.objects[label]
            raise InputError(
                f"{dataset.place(index)}: the model has no object class {name!r}; it knows those "
                "that its training sets use or declare"
            )
        yield graph


def training_graphs(cfg: CfgNode, vocabulary: Vocabulary) -> Iterator[SceneGraph]:
    """The boxes and relations of all training sets, in the model's ids."""
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty, and the frequency prior is counted from it")
    for name in cfg.DATASETS.TRAIN:
        dataset = load_dataset(name)
        if dataset.vocabulary == vocabulary:
            yield from dataset
            continue
        for index, graph in enumerate(dataset):
            try:
                bare = replace(graph, attributes=graph.attributes[:0], attribute_scores=None)
                yield bare.with_vocabulary(vocabulary)
            except InputError as error:
                raise InputError(f"{dataset.place(index)}: {error} for this model") from None


def _detection_file(files: Sequence[str], names: Sequence[str], name: str, key: str) -> str | None:
    if files and len(files) != len(names):
        raise InputError(f"DATASETS.DETECTION_FILES_{key} needs one file for each dataset")
    return files[list(names).index(name)] if files else None


def _load_detections(
    cfg: CfgNode, file: str | None, dataset: SceneGraphDataset, vocabulary: Vocabulary, key: str
) -> SceneGraphDataset:
    detections = open_detections(find_file(file), dataset) if file else dataset.detections
    if detections is None:
        raise InputError(
            f"the model needs outside detections for {dataset.path}: name a file in "
            f"DATASETS.DETECTION_FILES_{key}, or use the true boxes "
            f"({'TRAIN_BOXES truth' if key == 'TRAIN' else 'TEST.RELATION_MODES predcls'})"
        )
    aliases = cfg.DATASETS.CLASS_ALIASES
    classes = ClassMapper(vocabulary, find_file(aliases) if aliases else None)
    return join_detections(detections, dataset, classes)


def _check_pixels(
    cfg: CfgNode, dataset: SceneGraphDataset, graphs: Iterable[SceneGraph]
) -> Iterator[SceneGraph]:
    """Passes on the graphs that have the picture, or the boxes in pixels, that the model needs."""
    reads_pixels = model_layout(cfg).reads_pixels
    adds_a_pixel = cfg.MODEL.LEGACY_BOX_ARITHMETIC and cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER
    inverted, turned = [], []
    for index, graph in enumerate(graphs):
        path = graph.image_path
        if graph.normalized and graph.width is None and adds_a_pixel:
            raise InputError(
                f"{dataset.place(index)}: its boxes are normalised, and the overlap filter of "
                "MODEL.LEGACY_BOX_ARITHMETIC needs pixels; add the photos, or turn that off"
            )
        has_picture = graph.has_picture or "://" in (path or "")  # PathManager opens URLs
        if (graph.boxes[:, 2:] < graph.boxes[:, :2]).any():
            inverted.append(dataset.place(index))
        if reads_pixels and path and not graph.image_loader and (header := read_header(path)):
            if graph.width and graph.height:
                check_size(path, header[0], (graph.width, graph.height))
            turned += [path] if header[1] != AS_STORED else []
        if reads_pixels and graph.normalized and graph.width is None and has_picture:
            raise InputError(f"{dataset.place(index)}: normalised boxes need a width and a height")
        if reads_pixels and not has_picture:
            lack = f"{path} is missing" if path else "there is none"
            raise InputError(f"{dataset.place(index)}: the model needs the picture, and {lack}")
        yield graph
    if turned:
        logger.warning(
            f"{turned[0]}: viewers turn this photo by its EXIF data ({len(turned)} are like it). "
            "Boxes are taken to be for the pixels as stored; see docs/formats.md."
        )
    if inverted:
        logger.warning(
            f"{inverted[0]}: a box ends before it starts ({len(inverted)} images have one). "
            "Boxes are x1, y1, x2, y2, and not x, y, width, height."
        )


def _workers(cfg: CfgNode) -> int:
    return min(cfg.DATALOADER.NUM_WORKERS, usable_cores())


def build_train_loader(cfg: CfgNode, vocabulary: Vocabulary) -> Any:
    layout, node = model_layout(cfg), cfg.DATASETS
    boxes = cfg.MODEL.ROI_RELATION_HEAD.TRAIN_BOXES if cfg.MODEL.RELATION_ON else None
    if boxes == "detector" and not layout.detector:
        raise InputError('this model has no detector; set TRAIN_BOXES to "truth" or "file"')
    if not node.TRAIN:
        raise InputError("DATASETS.TRAIN is empty")
    parts = []
    for name in node.TRAIN:
        stored = load_dataset(name)
        dataset, detections = _numbered_for(stored, vocabulary), None
        if boxes == "file":
            file = _detection_file(node.DETECTION_FILES_TRAIN, node.TRAIN, name, "TRAIN")
            detections = _load_detections(cfg, file, stored, vocabulary, "TRAIN")
        graphs = _check_pixels(cfg, dataset, _checked(dataset, vocabulary))
        counts = np.array([(len(g.boxes), len(g.predicates)) for g in graphs]).reshape(-1, 2)
        rows = np.flatnonzero((counts[:, 0] > 0) | (not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS))
        if not len(rows):
            raise InputError(f"{dataset.path}: there is no image to train on")
        objects, triplets = counts.sum(axis=0)
        logger.info(
            f"Training on {name}: {len(rows)} images, {objects} boxes, {triplets} triplets."
        )
        parts.append(DatasetDicts(dataset, rows.tolist(), detections))
    mapper = SceneGraphMapper(cfg, True, vocabulary=vocabulary)
    return build_detection_train_loader(
        cfg, dataset=ConcatDataset(parts), mapper=mapper, num_workers=_workers(cfg)
    )


def build_test_loader(cfg: CfgNode, name: str, vocabulary: Vocabulary, mode: str) -> Any:
    """Yields each image of the dataset once, with what `mode` gives the model."""
    layout, node = model_layout(cfg), cfg.DATASETS
    mapper = SceneGraphMapper(cfg, False, vocabulary=vocabulary, mode=mode)
    if mode == "sgcls" and not layout.detector:
        raise InputError("sgcls needs a detector to label the boxes, and this model has none")
    stored = load_dataset(name)
    dataset, detections = _numbered_for(stored, vocabulary), None
    if not len(dataset):
        raise InputError(f"{dataset.path}: there is no image to test on")
    if mode == "sgdet":
        files = node.DETECTION_FILES_TEST if name in node.TEST else ()
        file = _detection_file(files, node.TEST, name, "TEST")
        if file or not layout.detector:
            detections = _load_detections(cfg, file, stored, vocabulary, "TEST")
    graphs = _checked(dataset, vocabulary) if mode in ("predcls", "forced") else iter(dataset)
    for _ in _check_pixels(cfg, dataset, graphs):
        pass
    records = DatasetDicts(dataset, list(stored.positions.values()), detections)
    workers = _workers(cfg) if layout.reads_pixels else 0
    return build_detection_test_loader(records, mapper=mapper, num_workers=workers)
