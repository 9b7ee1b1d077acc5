"""Write a dataset in another format, and report what that format cannot hold."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..graph.dataset import DatasetView, SceneGraphDataset
from ..graph.scene_graph import SceneGraph
from ..utils.errors import InputError, abbreviate
from ..utils.files import is_gzipped, plain_suffix, read_text, read_yaml
from ..utils.outputs import prepare_outputs
from .formats import label_studio
from .formats.coco import image_folder, write_coco
from .formats.jsonl import write_jsonl
from .formats.triplet_csv import write_triplet_csv
from .formats.tsv import side_file, write_tsv

# A "tsv-dataset" is a YAML file with its tables and label map, and a "tsv" is one table.
_FORMAT_OF_SUFFIX = {
    ".jsonl": "jsonl",
    ".json": "coco",
    ".yaml": "tsv-dataset",
    ".yml": "tsv-dataset",
    ".tsv": "tsv",
    ".csv": "csv",
}
_TSV_FORMATS = {"tsv-dataset", "tsv"}
_WITHOUT_VECTORS = {"coco", "csv", "label-studio"}
_ALL_BUT_JSONL = _TSV_FORMATS | _WITHOUT_VECTORS


def _format_of(target: Path) -> str | None:
    is_tasks = target.name.lower().endswith(label_studio.SUFFIX)
    return "label-studio" if is_tasks else _FORMAT_OF_SUFFIX.get(plain_suffix(target))


def _has_repeats(rows: np.ndarray) -> bool:
    return len(np.unique(rows, axis=0)) < len(rows)


def _has_equal_boxes(graph: SceneGraph) -> bool:
    return _has_repeats(np.column_stack([graph.boxes, graph.labels]))


def _has_attribute_with_separator(graph: SceneGraph) -> bool:
    return any(re.search("[|;,]", graph.names.attributes[i]) for i in graph.attributes[:, 1])


def _has(*field_names: str) -> Callable[[SceneGraph], bool]:
    """Return a function that tests whether a graph has a value in any of these fields."""

    def test(graph: SceneGraph) -> bool:
        values = (getattr(graph, name) for name in field_names)
        return any(value is not None and np.size(value) for value in values)

    return test


# Content that a graph may have, with the test for it and the formats that cannot hold it.
_GRAPH_CONTENT: dict[str, tuple[Callable[[SceneGraph], bool], set[str]]] = {
    "verified labels": (_has("verified_labels"), _ALL_BUT_JSONL),
    "scores": (_has("scores", "attribute_scores", "triplet_scores"), {"coco", "label-studio"}),
    "the attributes' scores": (_has("attribute_scores"), {"csv"}),
    "two boxes with the same class and corners": (_has_equal_boxes, {"csv"}),
    "an attribute with | ; or , in its name": (_has_attribute_with_separator, {"csv"}),
    "repeated triplets": (lambda graph: _has_repeats(graph.relations), {"label-studio"}),
    "embedded images": (lambda graph: graph.image_loader is not None, {"csv"}),
    "the times of frames": (_has("time"), _ALL_BUT_JSONL),
    "the track ids": (_has("track_ids"), _ALL_BUT_JSONL),
    "probabilities and class boxes": (
        _has("class_probs", "class_boxes", "predicate_probs"),
        _WITHOUT_VECTORS,
    ),
    "feature vectors": (_has("features", "pair_features"), _WITHOUT_VECTORS),
    "pairs without a triplet": (
        lambda graph: len(graph.pairs) > len(set(graph.triplet_pairs)),
        _ALL_BUT_JSONL,
    ),
    "attributes with the score 0": (
        lambda graph: bool(np.any(graph.attribute_scores == 0)),
        _TSV_FORMATS,
    ),
    "image sizes": (_has("width"), {"tsv"}),
    "images": (_has("image_path", "image_loader"), {"tsv"}),
}


def prepare_target(source: SceneGraphDataset, target: Path, images: bool, overwrite: bool) -> None:
    """Raise an InputError unless `convert` may write `target`, and the files that go beside it.

    Even with `overwrite`, a file beside the target is replaced only if the old target names it.
    """
    side_files = _side_files(source, target, images)
    tables = [path for path in (target, *side_files) if path.suffix.lower() == ".tsv"]
    outputs = [target, *side_files, *(path.with_suffix(".lineidx") for path in tables)]
    prepare_outputs(outputs, inputs=source.source_files(), overwrite=overwrite)
    for path in filter(Path.exists, side_files):
        if not _names_file(target, path):
            raise InputError(f"{path} exists, and is not part of {target}; choose another name")


def _side_files(source: SceneGraphDataset, target: Path, images: bool) -> list[Path]:
    """Return the files and folders that converting writes beside `target`."""
    target_format = _format_of(target)
    if target_format == "label-studio":
        return [label_studio.config_file(target)]
    if target_format == "tsv-dataset":
        keys = ["labelmap", "linelist", "label", "hw"]
        keys += ["img"] if images else []
        keys += ["predictedbbox"] if source.detections is not None else []
        return [side_file(target, key) for key in keys]
    folder = image_folder(target)
    if target_format == "coco" and images and folder.exists():
        return [folder] if any(graph.image_loader for graph in source) else []
    return []


def _names_file(target: Path, path: Path) -> bool:
    """Return whether the existing dataset `target` refers to a file or a folder beside it."""
    if not target.is_file():
        return False
    if _format_of(target) == "label-studio":
        return True  # its config has the same name
    if path.is_dir():
        numbered_image = rf'"{re.escape(path.name)}/\d{{7}}\.'  # as `write_coco` names them
        return re.search(numbered_image, read_text(target)) is not None
    entries = read_yaml(target)
    return isinstance(entries, dict) and path.name in entries.values()


def without_unreadable(source: SceneGraphDataset, target: Path) -> SceneGraphDataset:
    """Leave out the images that `predict` could not read, if `target` needs every image."""
    needs_images = _format_of(target) in ("label-studio", "tsv-dataset")
    if not (needs_images and source.is_predicted and source.unread):
        return source
    view = DatasetView(source, rows=[row for row, graph in enumerate(source) if graph.size])
    view.unread = (f"the {len(source) - len(view):,} images that were unreadable",)
    return view


def convert(source: SceneGraphDataset, target: Path, images: bool = True) -> list[str]:
    """Write `source` to `target`, in the format that the target's extension names.

    Args:
        source: The dataset to convert.
        target: A .jsonl, .csv, .json (COCO), .label-studio.json, .yaml (TSV dataset) or .tsv file.
        images: Whether to copy the images, where the format stores them.

    Returns:
        A description of each thing that the source has and the target does not.
    """
    target_format = _format_of(target)
    if target_format is None:
        raise InputError(
            f"{target}: unknown format; the name must end in .jsonl, .csv, .json (COCO), "
            f"{label_studio.SUFFIX}, or .yaml or .tsv (TSV)"
        )
    if target_format in _TSV_FORMATS and is_gzipped(target):
        raise InputError(f"{target}: a TSV is indexed by byte, so it cannot be written gzipped")
    if not len(source):
        raise InputError(f"{source.path}: it has no image, so {target} is not written")
    omissions = _dataset_omissions(source, target_format)
    if target_format == "tsv-dataset" and images and _all_image_files_missing(source):
        images = False
        omissions.append("the images or their file names, because none of the files is there")
    losses: Counter[str] = Counter()
    unused = set(source.vocabulary.predicates)
    progress = tqdm(total=len(source), unit=" images", leave=False, disable=None)

    def prepare(graph: SceneGraph) -> SceneGraph:
        progress.update()
        unused.difference_update(graph.names.predicates[i] for i in graph.predicates.tolist())
        for what, (is_present, lossy_formats) in _GRAPH_CONTENT.items():
            if target_format in lossy_formats and is_present(graph):
                losses[what] += 1
        if not images and target_format != "tsv-dataset":
            graph = replace(graph, image_loader=None)
        needs_pixels = target_format in (*_TSV_FORMATS, "csv")
        return graph.in_pixels() if needs_pixels and graph.width else graph

    view = DatasetView(source, prepare)
    view.positions = source.positions
    if target_format == "jsonl":
        write_jsonl(target, view, **(source.made_with or {}))
    elif target_format == "coco":
        write_coco(target, view)
    elif target_format == "csv":
        write_triplet_csv(target, view)
    elif target_format == "label-studio":
        label_studio.write_tasks(target, view, label_studio.image_folder(source))
    else:
        write_tsv(target, view, images=images)
    progress.close()
    is_truth = not (source.is_predicted or source.mode)
    if unused and is_truth and target_format in ("csv", "label-studio"):
        omissions.append(f"the unused predicates {abbreviate(sorted(unused))}, which mR@K counts")
    return omissions + [f"{what} (in {count:,} images)" for what, count in losses.items()]


def how_to_open(source: SceneGraphDataset, target: Path) -> str | None:
    """Return the steps that open a converted file in its own tool, if it needs any."""
    if _format_of(target) != "label-studio":
        return None
    folder = label_studio.image_folder(source)
    config = label_studio.config_file(target)
    return f"""To label them:
  1. Start Label Studio with:
     LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true \\
     LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(folder.parent))} \\
     label-studio
  2. Create a project, import {target}, and paste {config} as its custom template.
  3. Under Settings, Cloud Storage, add the local files in {folder}. Do not sync."""


def _all_image_files_missing(source: SceneGraphDataset) -> bool:
    """Return whether the dataset refers to its images by path, and none of the files exists."""
    return bool(source[0].image_path) and not any(graph.has_image for graph in source)


def _dataset_omissions(source: SceneGraphDataset, target_format: str) -> list[str]:
    """Describe the properties of the whole dataset that `target_format` cannot hold."""
    repeats = len(source) - len(source.positions)
    is_tsv_dataset = target_format == "tsv-dataset"
    is_jsonl = target_format == "jsonl"
    is_omitted = {
        f"the linelist's {repeats:,} repeats": repeats and not is_tsv_dataset,
        "the predictedbbox detections": not is_tsv_dataset and source.detections is not None,
        f"the mode ({source.mode})": source.mode and not is_jsonl,
        "Open Images' label codes": source.vocabulary.codes and not is_jsonl,
        "the splits; convert each on its own, as in SOURCE#train": (
            source.has_splits and not source.split
        ),
        "the fact that YOLO's boxes refer to images after EXIF rotation": source.boxes_are_upright,
        **dict.fromkeys(source.unread, True),
        "the label map": target_format == "tsv",
        f"the default protocol; evaluate it with --protocol {source.default_protocol}": (
            source.default_protocol != SceneGraphDataset.default_protocol
        ),
    }
    return [what for what, omitted in is_omitted.items() if omitted]
