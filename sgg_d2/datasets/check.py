"""Counting a dataset, and finding everything that is wrong with it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..transforms.renaming import plain_name
from ..utils.errors import InputError, collecting_problems, skippable
from ..utils.images import decode_photo
from ..utils.orientation import AS_STORED
from ..utils.system import run_in_threads
from ..vocabulary import KINDS
from .open import open_dataset

_SLACK = 1.0  # pixels that a box may overhang by, since tools round
_RARE = 10


class Problem(NamedTuple):
    kind: str
    message: str


@dataclass
class Audit:
    """
    Attributes:
        names: how often each name of each kind is used, with 0 for those that are only declared.
        first_use: where each name of each kind first occurs.
        pictures: each image's place, by a digest of its file or, else by its path or id.
    """

    source: str
    counts: Counter[str] = field(default_factory=Counter)
    names: dict[str, Counter[str]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    first_use: dict[tuple[str, str], str] = field(default_factory=dict)
    pictures: dict[bytes | str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "dataset": self.source,
            "counts": dict(self.counts),
            "names": {kind: dict(used.most_common()) for kind, used in self.names.items()},
            "problems": [problem._asdict() for problem in self.problems],
        }

    def long_tail(self, kind: str) -> dict[str, Any]:
        ranked = [item for item in self.names[kind].most_common() if item[1]]
        uses = np.array([count for _, count in ranked])
        return {
            "used": len(ranked),
            "unused": len(self.names[kind]) - len(ranked),
            "make half of all uses": int(np.searchsorted(uses.cumsum(), uses.sum() / 2))
            + bool(ranked),
            f"have under {_RARE}": int((uses < _RARE).sum()),
            "commonest": ranked[:5],
            "rarest": ranked[5:][-3:],
        }


def audit(sources: Sequence[str], pictures: bool = True) -> list[Audit]:
    """The first dataset is taken for the training set of the others."""
    audits = [_audit_one(source, pictures) for source in sources]
    for index, later in enumerate(audits):
        for earlier in audits[:index]:
            for key in filter(earlier.pictures.__contains__, later.pictures):
                message = f"{later.pictures[key]}: the same image is at {earlier.pictures[key]}"
                later.problems.append(Problem("in both splits", message))
        for (kind, name), place in later.first_use.items() if index else ():
            if name not in audits[0].names[kind]:
                message = f"{place}: {audits[0].source} lacks the {KINDS[kind]} {name!r}"
                later.problems.append(Problem("unknown name", message))
    return audits


def _audit_one(source: str, pictures: bool) -> Audit:
    result = Audit(source, Counter(dict.fromkeys(("images", "boxes", "triplets", "attributes"), 0)))
    with collecting_problems() as refused:
        dataset = open_dataset(source)
        result.names = {k: Counter(dict.fromkeys(getattr(dataset.vocabulary, k), 0)) for k in KINDS}
        tasks = (partial(_look, *x, pictures) for x in _graphs(dataset))
        total = len(dataset.positions)
        for place, graph, key, problems in tqdm(
            run_in_threads(tasks), total=total, unit=" images", leave=False, disable=None
        ):
            _count(result, place, graph)
            result.problems += problems
            if (first := result.pictures.setdefault(key, place)) != place:
                result.problems.append(
                    Problem("repeated picture", f"{place}: it is also at {first}")
                )
    rows = dict.fromkeys(Problem(error.problem, str(error)) for error in refused)
    result.problems = [*rows, *result.problems, *_twin_names(result)]
    return result


def _graphs(dataset: SceneGraphDataset) -> Iterator[tuple[str, SceneGraph]]:
    for row in dataset.positions.values():
        with skippable():
            graph = dataset[row]
            yield dataset.place(row), graph


def _count(result: Audit, place: str, graph: SceneGraph) -> None:
    relations = graph.relations
    result.counts.update(
        {
            "images": 1,
            "boxes": len(graph.boxes),
            "triplets": len(relations),
            "attributes": len(graph.attributes),
            "images without boxes": not len(graph.boxes),
            "images without triplets": not len(relations),
            "repeated triplets": len(relations) - len(set(map(tuple, relations.tolist()))),
            "triplets from a box to itself": int((relations[:, 0] == relations[:, 1]).sum()),
        }
    )
    for kind, ids in graph.ids_by_kind().items():
        for name in map(getattr(graph.names, kind).__getitem__, ids.tolist()):
            result.names[kind][name] += 1
            result.first_use.setdefault((kind, name), place)


def _look(place: str, graph: SceneGraph, pictures: bool) -> tuple:
    """An image's place, its graph, the key of its picture and its problems."""
    problems: list[tuple[str, str]] = []
    key: bytes | str = os.path.abspath(graph.image_path) if graph.image_path else graph.image_id
    size = (graph.width, graph.height) if graph.width else None
    if pictures:
        kind = "missing image"
        try:
            data = graph.image_bytes()
            kind, key = "corrupt image", blake2b(data, digest_size=16).digest()
            pixels, orientation = decode_photo(data, graph.image_path or "its picture")
            found = pixels.shape[1], pixels.shape[0]
            if size not in (None, found):
                sizes = "the picture is {} x {}, and the labels say {} x {}".format(
                    *found, *size or ()
                )
                problems.append(("size disagrees", sizes))
            if orientation != AS_STORED:
                turned = "viewers turn this picture by its EXIF data; boxes must be for it unturned"
                problems.append(("turned picture", turned))
            size = size or found
        except InputError as error:
            problems.append((kind, str(error)))
    problems += _box_problems(graph, (1, 1) if graph.normalized else size)
    return place, graph, key, [Problem(kind, f"{place}: {text}") for kind, text in problems]


def _box_problems(graph: SceneGraph, size: Any) -> Iterator[tuple[str, str]]:
    boxes, slack = graph.boxes, 1e-3 if graph.normalized else _SLACK
    empty = (boxes[:, 2:] <= boxes[:, :2]).any(axis=1)
    limits = np.array([*(size or (np.inf,) * 2)] * 2) + slack
    outside = ((boxes < -slack) | (boxes > limits)).any(axis=1)
    image = "the image" + ("" if size is None else " of {} x {}".format(*size))
    for kind, rows, text in (
        ("empty box", empty, "has no area"),
        ("outside box", outside, f"leaves {image}"),
    ):
        for row in np.flatnonzero(rows):
            name, corners = graph.names.objects[graph.labels[row]], boxes[row].round(3).tolist()
            yield kind, f"box {row} ({name!r}) at {corners} {text}"


def _twin_names(result: Audit) -> Iterator[Problem]:
    for kind, used in result.names.items():
        spellings = defaultdict(list)
        for name, _ in used.most_common():
            spellings[plain_name(name)].append(name)
        for usual, *others in spellings.values():
            for name in others:
                place = result.first_use.get((kind, name), result.source)
                message = f"{place}: the {KINDS[kind]} {name!r} is also spelled {usual!r}"
                yield Problem("two spellings", message)
