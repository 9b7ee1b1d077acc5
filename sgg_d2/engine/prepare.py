"""Rewriting a run's datasets into OUTPUT_DIR/prepared, as the config's PREPARE node asks."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..catalog import load_dataset
from ..config import default_config
from ..config.loading import with_values
from ..data.pooling import CommonestForms, SharedNames
from ..data.split import VALIDATION_SPLITS, hold_out, labels_digest, overlapping_ids, with_split
from ..distributed import all_gather
from ..graph.renaming import read_aliases, read_merges
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import KINDS, Vocabulary
from ..io.builtin import find_file
from ..io.formats.jsonl import graph_line, header_line
from ..io.warnings import lacks_unrelated_boxes
from ..metrics.report import BOX_METRICS
from ..modeling.layout import model_layout
from ..saved.model import configured_weights
from ..saved.run_files import PREPARED
from ..utils.errors import InputError
from ..utils.files import plain_stem
from ..utils.outputs import atomic_write

logger = logging.getLogger(__name__)

_MERGES_KEYS = dict(zip(KINDS, ("CLASS_MERGES", "PREDICATE_MERGES", "ATTRIBUTE_MERGES")))
_FEWEST_USES = 20  # of a name that is trained on, and then left out of the model
_MOST_REPEATS = 4  # of a set in one epoch; more would be memorized


@dataclass
class _Set:
    """A dataset that is being prepared. `source` names it, and `path` is where it is written."""

    source: str
    path: Path
    vocabulary: Vocabulary
    graphs: list[SceneGraph] = field(repr=False)


def merges_names(cfg: CfgNode) -> bool:
    """Return whether preparing the data changes its names."""
    return cfg.PREPARE.ENABLED and any(cfg.PREPARE[key] for key in _MERGES_KEYS.values())


def needs_relations(cfg: CfgNode) -> bool:
    """Return whether a run needs triplets. One validated on objects or attributes does not."""
    return cfg.MODEL.RELATION_ON and not cfg.VALIDATION.METRIC.startswith(BOX_METRICS)


def prepare_data(cfg: CfgNode, resuming: bool) -> CfgNode:
    """Write the prepared sets, and return the config that uses them. Every process calls this.

    The result's PREPARE node is at its defaults, because its data needs no more preparing.

    Args:
        resuming: The run has prepared its sets before. Raise an InputError if they would differ.
    """
    # Only the main process works, so that the others need not decode every image too.
    values = all_gather(_write_sets(cfg, resuming) if comm.is_main_process() else None)[0]
    if not values["DATASETS.TEST"] and values["VALIDATION.DATASET"]:
        values["DATASETS.TEST"] = (values["VALIDATION.DATASET"],)
    return with_values(cfg, values | {"PREPARE": default_config().PREPARE})


def _write_sets(cfg: CfgNode, resuming: bool) -> dict[str, Any]:
    """Split, rename and write the sets. Return the config values that follow from them."""
    node = cfg.PREPARE
    folder = Path(cfg.OUTPUT_DIR, PREPARED)
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty")
    validated = cfg.VALIDATION.DATASET and with_split(cfg.VALIDATION.DATASET, VALIDATION_SPLITS)
    train = _read_sets(cfg.DATASETS.TRAIN, folder / "train")
    val = _read_sets([validated] if validated else [], folder / "val")
    calibration = _read_sets(cfg.VALIDATION.CALIBRATION_SETS, folder / "calibration")
    test = _read_sets(cfg.DATASETS.TEST if merges_names(cfg) else [], folder / "test")
    _drop_overlap(train, [*val, *calibration])
    if node.HOLD_OUT and not val:
        val = [_split_off(train, folder / "val.jsonl", node.HOLD_OUT, resuming)]

    values = _merge_names(cfg, train, [*val, *calibration], test) if merges_names(cfg) else {}
    sets = [*train, *val, *calibration, *test]
    for part in sets if needs_relations(cfg) else ():
        if not any(len(graph.predicates) for graph in part.graphs):
            raise InputError(f"{part.source}: none of the images to use has a relation")
    _share_names(cfg, train, [*val, *calibration])
    for part in (*train, *calibration):
        is_listed = any(f"{part.source}#".startswith(f"{name}#") for name in node.INCOMPLETE)
        # A list of triplets leaves out the objects that are in none.
        if is_listed or lacks_unrelated_boxes(load_dataset(part.source)):
            part.graphs = [replace(x, verified_labels=np.zeros(0, int)) for x in part.graphs]
    for part in sets if resuming else ():
        _check_unchanged(part)
    for part in sets:  # again on resuming, because the run or the images may have moved
        _write(part.path, part.graphs, part.vocabulary)

    has_images = [any(graph.has_image for graph in part.graphs) for part in train]
    if model_layout(cfg).optional_pixels and not any(has_images):
        values["MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.APPEARANCE"] = False
        if not cfg.DATASETS.DETECTION_FILES_TEST:
            values["TEST.RELATION_MODES"] = ("predcls",)
        values["VALIDATION.MODE"] = "predcls"
    return values | {
        "DATASETS.TRAIN": _paths(_epoch(train, has_images, node.IMAGE_SHARE)),
        "DATASETS.TEST": _paths(test) or cfg.DATASETS.TEST,
        "VALIDATION.DATASET": str(val[0].path) if val else "",
        "VALIDATION.CALIBRATION_SETS": _paths(calibration),
    }


def _read_sets(sources: Sequence[str], stem: Path) -> list[_Set]:
    """Read datasets that will be written as `stem`.jsonl, or, if several, under longer names."""
    sets = []
    for number, source in enumerate(sources, start=1):
        dataset = load_dataset(source)
        label = re.sub(r"\W+", "_", plain_stem(Path(source)))
        path = Path(f"{stem}{number}_{label}.jsonl" if len(sources) > 1 else f"{stem}.jsonl")
        sets.append(_Set(source, path, dataset.vocabulary, list(dataset.distinct())))
    return sets


def _paths(sets: Iterable[_Set]) -> tuple[str, ...]:
    return tuple(str(part.path) for part in sets)


def _check_unchanged(part: _Set) -> None:
    """Raise an InputError unless a set has the labels that the run has written before."""
    stored = load_dataset(str(part.path))[:] if part.path.exists() else []
    # Earlier releases replaced images that have an EXIF rotation with upright copies.
    folder = part.path.with_suffix("").resolve()
    copies = {x.image_id: x for x in stored if Path(x.image_path or "").parent == folder}
    part.graphs = [copies.get(graph.image_id, graph) for graph in part.graphs]
    if labels_digest(part.graphs) != labels_digest(stored):
        raise InputError(
            f"{part.source} is not the data that this run began with; repeat any --val that it "
            "had, or else use --overwrite in place of --resume, or another --out"
        )


def _write(path: Path, graphs: Iterable[SceneGraph], vocabulary: Vocabulary) -> None:
    with atomic_write(path) as file:
        file.write(header_line(vocabulary))
        for graph in graphs:
            file.write(graph_line(graph.with_vocabulary(vocabulary), path.parent, relative=True))


def _drop_overlap(train: list[_Set], others: list[_Set]) -> None:
    """Remove from the training sets every image that one of `others` has too."""
    names = [part.source for part in others]
    overlaps = overlapping_ids([part.source for part in train], names) if others else []
    for part, ids in zip(train, overlaps):
        part.graphs = [graph for graph in part.graphs if graph.image_id not in ids]
        cause = f"{len(ids):,} images are in both {part.source} and {', '.join(names)}"
        if ids and not part.graphs:
            raise InputError(f"{cause}, which leaves none to train on; leave out --val")
        if ids:
            logger.warning(f"{cause}, such as {min(ids)!r}. They are not trained on.")


def _split_off(train: list[_Set], path: Path, share: float, resuming: bool) -> _Set:
    """Remove a validation set from the only training set, and return it."""
    if len(train) > 1 or not 0 < share < 1:
        raise InputError("PREPARE.HOLD_OUT must be under 1, and takes a single training set")
    (whole,) = train
    if resuming and path.exists():
        ids: Collection[str] = load_dataset(str(path)).positions
    else:
        ids = hold_out(whole.graphs, share)
    held_out = [graph for graph in whole.graphs if graph.image_id in ids] or list(whole.graphs)
    # With too few images, both sides have them all, and the summary says so.
    whole.graphs = [graph for graph in whole.graphs if graph.image_id not in ids] or whole.graphs
    return replace(whole, path=path, graphs=held_out)


def _merge_names(
    cfg: CfgNode, train: list[_Set], val: list[_Set], test: list[_Set]
) -> dict[str, Any]:
    """Rewrite the sets in shared names. Return the config values that follow from those."""
    node = cfg.PREPARE
    files = {kind: node[key] for kind, key in _MERGES_KEYS.items() if node[key]}
    names = SharedNames({kind: read_merges(find_file(file)) for kind, file in files.items()})
    counts = [names.count(part.graphs, part.vocabulary) for part in train]
    uses = {kind: sum((x[kind] for x in counts), Counter()) for kind in KINDS}
    commonest = uses["attributes"].most_common(node.MAX_ATTRIBUTES * cfg.MODEL.ATTRIBUTE_ON)
    names.kept["attributes"] = [name for name, _ in commonest]
    values: dict[str, Any] = {"MODEL.ATTRIBUTE_ON": bool(commonest)}
    final = replace(names, kept=dict(names.kept))
    for kind in {"objects", "predicates"} & files.keys() if node.LISTED_ONLY else ():
        # A detector finds a class by its name, also without an example.
        listed = [x for x in names.listed(kind) if uses[kind][x] or kind == "objects"]
        if not any(uses[kind][name] for name in listed):
            raise InputError(f"{files[kind]} lists none of the training sets' {kind}")
        others = [x for x, count in uses[kind].items() if count >= _FEWEST_USES and x not in listed]
        names.kept[kind], final.kept[kind] = [*listed, *others], listed
    for sets, new in ((train, names), (val, final), (test, final)):
        for part in sets:
            part.graphs = list(new.rewrite(part.graphs, part.vocabulary))
            part.vocabulary = new.vocabulary(part.vocabulary)
    if "predicates" in final.kept:
        values["VALIDATION.KEPT_PREDICATES"] = final.kept["predicates"]
    if "objects" in final.kept:  # the model's classes begin with those of the first set
        values["MODEL.OWL.NUM_CLASSES"] = len(final.kept["objects"])
        train[0].vocabulary = Vocabulary(final.kept["objects"]).union(train[0].vocabulary)
    if node.EQUIVALENTS:
        groups = read_aliases(find_file(node.EQUIVALENTS))
        graphs = (graph for part in train for graph in part.graphs)
        forms = CommonestForms(groups, graphs, names.listed("predicates"))
        for part in (*train, *val, *test):
            part.graphs = list(map(forms.rewrite, part.graphs))
    return values


def _share_names(cfg: CfgNode, train: list[_Set], val: list[_Set]) -> None:
    """Declare every name that the model needs in the first training set.

    Several training sets keep their own predicates, since a set says nothing of those it lacks.
    """
    first = train[0]
    names = reduce(Vocabulary.union, (part.vocabulary for part in (*train, *val)))
    if len(train) > 1:
        first.vocabulary = first.vocabulary.union(Vocabulary(names.objects))
        return
    start = configured_weights(cfg)
    if start and cfg.MODEL.ATTRIBUTE_ON and not first.vocabulary.attributes:
        names = names.union(Vocabulary(attributes=start.vocabulary.attributes))
    if cfg.MODEL.RELATION_ON and not names.predicates:
        # Attributes come from the relation head, which then learns that nothing is related.
        names = names.union(Vocabulary(predicates=["related to"]))
    for part in (first, *val):
        part.vocabulary = names


def _epoch(train: list[_Set], has_images: list[bool], share: float) -> list[_Set]:
    """Repeat the sets that have images, until those make up about `share` of an epoch."""
    with_images = [part for part, has in zip(train, has_images) if has]
    images = sum(len(part.graphs) for part in with_images)
    others = sum(len(part.graphs) for part in train) - images
    repeats = round(share * others / ((1 - share) * images)) if images and share < 1 else 1
    return train + with_images * (min(repeats, _MOST_REPEATS) - 1)
