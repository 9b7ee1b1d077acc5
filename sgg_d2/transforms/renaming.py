"""Giving graphs other names: merging some, and dropping what has none."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.arrays import floats
from ..utils.errors import InputError, abbreviate
from ..utils.files import StrPath, digest, read_text
from ..vocabulary import Vocabulary


def plain_name(name: str) -> str:
    """Without the differences of case and spacing that never mean another thing."""
    name = unicodedata.normalize("NFC", name)  # macOS may store an accent apart from its letter
    return " ".join(re.split(r"[\s_-]+", name.casefold())).strip()


def read_aliases(path: Path) -> list[list[str]]:
    """Each line lists names for one thing, between commas, semicolons or tabs."""
    lines = (re.split("[,;\t]", line) for line in read_text(path).splitlines())
    groups = ([name for cell in line if (name := cell.strip().strip('"'))] for line in lines)
    return [group for group in groups if group]


def renamed(graph: SceneGraph, vocabulary: Vocabulary, ids: Mapping[str, np.ndarray]) -> SceneGraph:
    """`ids` has, for each kind, every old id's new one, or -1 to drop what bears it.

    A dropped box takes its attributes and relations along. Vectors over the old names are dropped.
    """

    def rows(names: str, kept: np.ndarray) -> dict[str, Any]:
        values = {name: getattr(graph, name) for name in names.split()}
        return {name: None if x is None else x[kept] for name, x in values.items()}

    labels, predicates = ids["objects"][graph.labels], ids["predicates"][graph.predicates]
    owners, attributes = graph.attributes[:, 0], ids["attributes"][graph.attributes[:, 1]]
    boxes = labels >= 0
    box_at = boxes.cumsum() - 1
    described = boxes[owners] & (attributes >= 0)
    triplets = boxes[graph.relations[:, :2]].all(axis=1) & (predicates >= 0)
    pairs, triplet_pairs = np.unique(graph.triplet_pairs[triplets], return_inverse=True)
    verified = None if graph.verified_labels is None else ids["objects"][graph.verified_labels]
    return replace(
        graph,
        vocabulary=vocabulary,
        labels=labels[boxes],
        verified_labels=None if verified is None else verified[verified >= 0],
        attributes=np.column_stack([box_at[owners], attributes])[described],
        pairs=box_at[graph.pairs[pairs]],
        triplet_pairs=triplet_pairs,
        predicates=predicates[triplets],
        class_probs=None,
        class_boxes=None,
        predicate_probs=None,
        **rows("boxes scores features", boxes),
        **rows("attribute_scores", described),
        **rows("pair_features", pairs),
        **rows("triplet_scores", triplets),
    )


class ClassMapper:
    """Maps any detector's class names to a vocabulary's, and counts the boxes that have no match.

    A name matches exactly; or else apart from case, spaces, hyphens and underscores; or else
    through an alias.

    Attributes:
        unmapped: a Counter of the boxes that were dropped, by name.
    """

    def __init__(
        self, vocabulary: Vocabulary, aliases: StrPath | Mapping[str, str] | None = None
    ) -> None:
        """`aliases` maps their names to ours, or is a file with one thing's names on each line."""
        self.vocabulary = vocabulary
        self.unmapped: Counter[str] = Counter()
        self._exact = {name: index for index, name in enumerate(vocabulary.objects)}
        self._plain = {plain_name(name): index for name, index in reversed(self._exact.items())}
        groups: Sequence[Sequence[str]] = []
        if isinstance(aliases, Mapping):
            vocabulary.ids("objects", list(aliases.values()))
            groups = [(ours, theirs) for theirs, ours in aliases.items()]
        elif aliases:
            groups = read_aliases(Path(aliases))
        own = dict(self._plain)
        for group in ([plain_name(name) for name in group] for group in groups):
            if (index := next((own[name] for name in group if name in own), None)) is not None:
                self._plain = dict.fromkeys(group, index) | self._plain

    def ids(self, names: Sequence[str]) -> np.ndarray:
        """-1 for a name without a match. Nothing is counted."""
        found = [self._exact.get(x, self._plain.get(plain_name(x), -1)) for x in names]
        return np.array(found, dtype=np.int64)

    def unknown_names(self, names: Sequence[str]) -> list[str]:
        """Those without a match, each once."""
        return list(dict.fromkeys(x for x, found in zip(names, self.ids(names)) if found < 0))

    def detections(
        self, boxes: Any, names: Sequence[str], scores: Any = None, **fields: Any
    ) -> SceneGraph:
        """The boxes whose classes match. `fields` are the graph's others, such as `image_id`."""
        corners = floats("boxes", boxes, (None, 4))
        if len(names) != len(corners) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{len(corners)} boxes need as many class names, as text")
        labels = self.ids(names)
        kept = labels >= 0
        if scores is not None:
            fields["scores"] = floats("scores", scores, (len(corners),))[kept]
        graph = SceneGraph(
            boxes=corners[kept], labels=labels[kept], vocabulary=self.vocabulary, **fields
        )
        self.unmapped.update(str(name) for name, label in zip(names, labels) if label < 0)
        return graph

    def digest(self) -> str:
        """Equal for two mappers that map alike."""
        return digest([ascii(sorted(self._plain.items())).encode()])

    def report(self) -> str:
        counts = [f"{name!r} ({count})" for name, count in self.unmapped.most_common()]
        return f"{self.unmapped.total()} boxes have a class that the model lacks: {abbreviate(counts, 20)}"


DROPPED = "-"


def read_merges(path: Path) -> dict[str, str]:
    """Each line has a predicate's new name, or "-" to drop it, and then its old ones."""
    merges: dict[str, str] = {}
    for first, *old in read_aliases(path):
        new = " ".join(first.split())  # a no-break space too
        for name in filter(None, map(plain_name, [new, *old])):
            if merges.setdefault(name, new) != new:
                raise InputError(f"{path}: {name!r} is listed under {merges[name]!r} and {new!r}")
    return merges


def with_merged_predicates(
    dataset: SceneGraphDataset, merges: dict[str, str]
) -> tuple[Vocabulary, Iterator[SceneGraph]]:
    """Boxes and relations alone. A predicate that is not listed keeps its name."""
    new = [merges.get(plain_name(name), name) for name in dataset.vocabulary.predicates]
    kept = [name for name in dict.fromkeys(new) if name != DROPPED]
    names = Vocabulary(dataset.vocabulary.objects, kept)
    ids = np.array([-1 if name == DROPPED else kept.index(name) for name in new], dtype=np.int64)

    def merged(graph: SceneGraph) -> SceneGraph:
        rows = np.column_stack([graph.relations[:, :2], ids[graph.predicates]])
        own = ["boxes", "labels", "image_id", "width", "height", "normalized"]
        bare = SceneGraph.from_relations(
            np.unique(rows[rows[:, 2] >= 0], axis=0), **{key: getattr(graph, key) for key in own}
        )
        return replace(bare, vocabulary=names)

    return names, map(merged, dataset.distinct())
