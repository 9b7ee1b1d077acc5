"""From a dataset in any format to one that we write, with an account of what that cannot hold."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..dataset import SceneGraphDataset
from ..formats.coco.writer import photo_folder, write_coco
from ..formats.jsonl import write_jsonl
from ..formats.tsv.writer import write_tsv
from ..graph import SceneGraph
from ..utils.errors import InputError
from ..utils.files import is_gzipped, plain_suffix

TARGETS = {
    ".jsonl": "JSON Lines",
    ".yaml": "TSV",
    ".yml": "TSV",
    ".tsv": "one TSV",
    ".json": "COCO JSON",
}
_TSV, _COCO = {"TSV", "one TSV"}, {"COCO JSON"}


def _has(*names: str) -> Callable[[SceneGraph], bool]:
    return lambda graph: any(
        np.size(x) for name in names if (x := getattr(graph, name)) is not None
    )


# What an image may have, and the targets that have no place for it.
_OF_IMAGES: dict[str, tuple[Callable[[SceneGraph], bool], set[str]]] = {
    "verified labels": (_has("verified_labels"), _TSV | _COCO),
    "scores": (_has("scores", "attribute_scores", "triplet_scores"), _COCO),
    "probabilities and class boxes": (_has("class_probs", "class_boxes", "predicate_probs"), _COCO),
    "feature vectors": (_has("features", "pair_features"), _COCO),
    "pairs without a triplet": (lambda x: len(x.pairs) > len({*x.triplet_pairs}), _TSV | _COCO),
    "attributes with the score 0": (lambda x: bool(np.any(x.attribute_scores == 0)), _TSV),
    "image sizes": (_has("width"), {"one TSV"}),
    "pictures": (_has("image_path", "image_loader"), {"one TSV"}),
}


def existing_files(target: Path) -> list[Path]:
    """Those that writing `target` would replace."""
    kind, found = TARGETS.get(plain_suffix(target)), [target]
    if kind == "TSV":
        tables = ("linelist", "label", "hw", "img", "predictedbbox")
        parts = ["labelmap.json", *(f"{name}.tsv" for name in tables)]
        found += [target.with_suffix(f".{part}") for part in parts]
    found += [photo_folder(target)] if kind == "COCO JSON" else []
    return [path for path in found if path.exists()]


def convert(source: SceneGraphDataset, target: Path, images: bool = True) -> list[str]:
    """Returns what was left out, in words. Without `images`, no picture is copied."""
    if (kind := TARGETS.get(plain_suffix(target))) is None:
        raise InputError(f"{target}: name a .jsonl, a .json for COCO, or a .yaml or .tsv for TSV")
    if kind in _TSV and is_gzipped(target):
        raise InputError(f"{target}: a TSV is indexed by byte, so it cannot be written gzipped")
    lost = _lost_of_dataset(source, kind)
    if kind == "TSV" and images and len(source):
        first = source[0]
        if (
            first.image_path
            and not first.image_loader
            and not any(os.path.exists(graph.image_path or "") for graph in source)
        ):
            images, lost = False, [*lost, "the pictures' file names: none of the files is there"]
    watched = _Watched(source, kind, keep_pictures=images or kind == "TSV")
    if kind == "JSON Lines":
        write_jsonl(target, watched, **(source.made_with or {}))
    elif kind == "COCO JSON":
        write_coco(target, watched)
    else:
        write_tsv(target, watched, images=images)
    watched.progress.close()
    return [*lost, *(f"{what}, of {count:,} images" for what, count in watched.lost.items())]


def _lost_of_dataset(source: SceneGraphDataset, kind: str) -> list[str]:
    repeats = len(source) - len(source.positions)
    facts = {
        f"the linelist's {repeats:,} repeats": repeats and kind != "TSV",
        "the predictedbbox detections": kind != "TSV" and source.detections is not None,
        f"the mode, {source.mode}": source.mode and kind != "JSON Lines",
        "Open Images' label codes": source.vocabulary.codes and kind != "JSON Lines",
        "the splits; convert each on its own, as SOURCE#train": source.has_splits
        and not source.split,
        "that YOLO's boxes are for photos turned by their EXIF data": source.boxes_are_upright,
        **dict.fromkeys(source.unread, True),
        "the label map": kind == "one TSV",
        f"the default protocol: score it with --protocol {source.default_protocol}": (
            source.default_protocol != SceneGraphDataset.default_protocol
        ),
    }
    return [what for what, holds in facts.items() if holds]


class _Watched(SceneGraphDataset):
    """Counts what the target lacks a place for, as the writer reads each graph."""

    def __init__(self, source: SceneGraphDataset, kind: str, keep_pictures: bool) -> None:
        self._take_traits(source)
        self._source, self._kind, self._keep_pictures = source, kind, keep_pictures
        self.path, self.vocabulary, self.positions = (
            source.path,
            source.vocabulary,
            source.positions,
        )
        self.lost: Counter[str] = Counter()
        self.progress = tqdm(total=len(source), unit=" images", leave=False, disable=None)

    @property
    def detections(self) -> SceneGraphDataset | None:
        return self._source.detections

    def __len__(self) -> int:
        return len(self._source)

    def _read_id(self, index: int) -> str:
        return self._source._read_id(index)

    def place(self, index: int) -> str:
        return self._source.place(index)

    def _read(self, index: int) -> SceneGraph:
        graph = self._source[index]
        self.progress.update()
        self.lost.update(self._lost(graph))
        graph = graph if self._keep_pictures else replace(graph, image_loader=None)
        return graph.in_pixels() if self._kind in _TSV and graph.width else graph

    def _lost(self, graph: SceneGraph) -> Iterator[str]:
        return (
            what for what, (has, kinds) in _OF_IMAGES.items() if self._kind in kinds and has(graph)
        )
