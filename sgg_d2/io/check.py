"""Count the contents of datasets and list their problems, for `sgg-d2 check`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import KINDS
from ..utils.errors import InputError, collecting_problems
from ..utils.files import digest
from ..utils.images import AS_STORED, decode_with_orientation
from ..utils.system import run_in_threads
from .formats.base import ReadOptions
from .open import open_as_stored
from .warnings import count_unrelated_boxes, misplaced_boxes, outside_boxes, spelling_groups

MAIN_COUNTS = ("images", "boxes", "triplets", "attributes")
UNRELATED_BOXES = "boxes in no triplet"


class Problem(NamedTuple):
    """One fault in a dataset. The message starts with the place where it is."""

    kind: str
    message: str


@dataclass
class Audit:
    """The result of checking one dataset.

    Attributes:
        source: The dataset's path or built-in name.
        counts: The MAIN_COUNTS, followed by counts of oddities such as "images without boxes".
        name_counts: For each kind of name, how often each name is used. Unused names have 0.
        problems: Everything that is wrong with the dataset.
        unread: What the file has besides, which a scene graph cannot hold.
        first_use: The place where each (kind, name) first occurs.
        image_places: The place of each image, by a hash of its file or else by its path or id.
    """

    source: str
    counts: Counter[str] = field(default_factory=Counter)
    name_counts: dict[str, Counter[str]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unread: Sequence[str] = ()
    first_use: dict[tuple[str, str], str] = field(default_factory=dict)
    image_places: dict[str, str] = field(default_factory=dict)

    def report(self, kind: str, place: str, cause: str) -> None:
        """Add a problem."""
        self.problems.append(Problem(kind, f"{place}: {cause}"))

    def to_dict(self) -> dict[str, Any]:
        """Return the counts and the problems, as `sgg-d2 check --json` prints them."""
        return {
            "dataset": self.source,
            "counts": dict(self.counts),
            "names": {kind: dict(uses.most_common()) for kind, uses in self.name_counts.items()},
            "problems": [problem._asdict() for problem in self.problems],
            "unread": list(self.unread),
        }


def audit(sources: Sequence[str], images: bool = True, format: str | None = None) -> list[Audit]:
    """Check each dataset on its own, and then against the others.

    Args:
        sources: Paths or built-in names. The first is taken to be the training set, so a name
            that only the others use is a problem.
        images: Whether to decode the images too. Otherwise only the labels are checked.
        format: The name of their format. By default it is detected.
    """
    audits = [_audit_dataset(source, images, format) for source in sources]
    for index, current in enumerate(audits[1:], start=1):
        for earlier in audits[:index]:
            for key, place in current.image_places.items():
                if key in earlier.image_places:
                    other = earlier.image_places[key]
                    current.report("in both splits", place, f"the same image is at {other}")
        for (kind, name), place in current.first_use.items():
            if name not in audits[0].name_counts[kind]:
                cause = f"{audits[0].source} lacks the {KINDS[kind]} {name!r}"
                current.report("unknown name", place, cause)
    return audits


def _audit_dataset(source: str, decode_images: bool, format: str | None) -> Audit:
    result = Audit(source, Counter(dict.fromkeys(MAIN_COUNTS, 0)))
    with collecting_problems() as read_errors:
        dataset = open_as_stored(Path(source), ReadOptions(format, exhaustive=True))
        result.unread = dataset.unread
        result.problems += [Problem("unread labels", message) for message in dataset.dropped]
        for kind in KINDS:
            result.name_counts[kind] = Counter(dict.fromkeys(getattr(dataset.vocabulary, kind), 0))
        tasks = (partial(_check_image, *x, decode_images) for x in dataset.readable())
        bar = {"total": len(dataset.positions), "unit": " images", "leave": False, "disable": None}
        for place, graph, key, faults in tqdm(run_in_threads(tasks), **bar):
            _add_counts(result, place, graph)
            for kind, cause in faults:
                if kind != "rotated image" or not dataset.is_drawn_upright:
                    result.report(kind, place, cause)
            if (first := result.image_places.setdefault(key, place)) != place:
                result.report("repeated image", place, f"the same image is at {first}")
        if misplaced := misplaced_boxes(dataset):  # one cause says more than a line for each box
            result.problems = [x for x in result.problems if x.kind != "outside box"]
            result.problems.append(Problem("misplaced boxes", misplaced))
    if not (len(dataset) or read_errors):
        result.report("empty dataset", source, "it has no image")
    _check_spellings(result)
    # A row that is read twice raises its error twice, but is listed once.
    distinct = {str(x).partition(" (read as ")[0]: x for x in read_errors}
    result.problems[:0] = [Problem(x.problem, str(x)) for x in distinct.values()]
    return result


def _add_counts(result: Audit, place: str, graph: SceneGraph) -> None:
    relations = graph.relations
    counts = {
        "images": 1,
        "boxes": len(graph.boxes),
        "triplets": len(relations),
        "attributes": len(graph.attributes),
        UNRELATED_BOXES: count_unrelated_boxes(graph),
        "images without boxes": not len(graph.boxes),
        "images without triplets": not len(relations),
        "repeated triplets": len(relations) - len(set(map(tuple, relations.tolist()))),
        "triplets from a box to itself": int((relations[:, 0] == relations[:, 1]).sum()),
    }
    result.counts.update(counts)
    for kind, names in graph.names_by_kind().items():
        result.name_counts[kind].update(names)
        for name in names:
            result.first_use.setdefault((kind, name), place)


def _check_image(
    place: str, graph: SceneGraph, decode_image: bool
) -> tuple[str, SceneGraph, str, list[tuple[str, str]]]:
    """Check one image's boxes and, with `decode_image`, its file.

    Returns:
        `place`, `graph`, its key in `Audit.image_places`, and each fault's kind and cause.
    """
    faults: list[tuple[str, str]] = []
    key = os.path.abspath(graph.image_path) if graph.image_path else graph.image_id
    size = graph.size
    if decode_image:
        data = None
        try:
            data = graph.image_bytes()
            key = digest([data])
            pixels, orientation = decode_with_orientation(data, graph.image_path or "its image")
        except InputError as error:
            faults.append(("missing image" if data is None else "corrupt image", str(error)))
        else:
            height, width = pixels.shape[:2]
            size = size or (width, height)
            if size != (width, height):
                text = f"the image is {width} x {height}, but its labels say {size[0]} x {size[1]}"
                faults.append(("size disagrees", text))
            if orientation != AS_STORED:
                text = "the image has an EXIF rotation; its boxes must refer to the unrotated image"
                faults.append(("rotated image", text))
    return place, graph, key, [*faults, *_box_faults(graph, (1, 1) if graph.normalized else size)]


def _box_faults(graph: SceneGraph, size: Any) -> Iterator[tuple[str, str]]:
    """Yield a kind and a cause for each bad box. `size` is (width, height), or None if unknown."""

    def describe(row: Any) -> str:
        name = graph.names.objects[graph.labels[row]]
        return f"box {row} ({name!r}) at {graph.boxes[row].round(3).tolist()}"

    image = "the image" if size is None else f"the {size[0]} x {size[1]} image"
    for row in np.flatnonzero((graph.boxes[:, 2:] <= graph.boxes[:, :2]).any(axis=1)):
        yield "empty box", f"{describe(row)} has no area"
    for row in np.flatnonzero(outside_boxes(graph, size)):
        yield "outside box", f"{describe(row)} extends outside {image}"


def _check_spellings(result: Audit) -> None:
    """Report an empty name, and each other spelling of a more common name."""
    for kind, uses in result.name_counts.items():
        if "" in uses:
            place = result.first_use.get((kind, ""), result.source)
            result.report("empty name", place, f"the name of one {KINDS[kind]} is empty")
        for usual, *others in spelling_groups(name for name, _ in uses.most_common()):
            for name in others:
                place = result.first_use.get((kind, name), result.source)
                cause = f"the {KINDS[kind]} {name!r} is also spelled {usual!r}"
                result.report("two spellings", place, cause)
