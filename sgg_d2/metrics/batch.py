"""Many images' graphs as flat arrays, so that numpy's cost per call is paid once for them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..graph import SceneGraph
from ..vocabulary import Vocabulary, not_discarded


@dataclass
class Rows:
    """Relations of a chunk, grouped by image. `subjects` and `objects` index its boxes."""

    image: np.ndarray
    subjects: np.ndarray
    objects: np.ndarray
    predicates: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(*(column[rows] for column in vars(self).values()))


class Graphs:
    """One side of a chunk. Every array has the entries of all images, end to end."""

    def __init__(self, graphs: Sequence[SceneGraph]) -> None:
        self.graphs = graphs
        self.boxes, self.labels = self._join("boxes"), self._join("labels")
        self.box_counts = np.array([len(graph.labels) for graph in graphs])
        self.box_starts = np.cumsum(self.box_counts) - self.box_counts
        self.box_image = np.repeat(np.arange(len(graphs)), self.box_counts)

    def _join(self, name: str) -> np.ndarray:
        return np.concatenate([getattr(graph, name) for graph in self.graphs])

    def _image_of(self, name: str) -> np.ndarray:
        counts = [len(getattr(graph, name)) for graph in self.graphs]
        return np.repeat(np.arange(len(counts)), counts)

    def _optional(self, name: str, per: str) -> np.ndarray:
        """Scores that some graphs may lack, which are NaN there."""
        parts = [getattr(graph, name) for graph in self.graphs]
        if all(part is None for part in parts):
            return np.full(sum(len(getattr(graph, per)) for graph in self.graphs), np.nan)
        lengths = (len(getattr(graph, per)) for graph in self.graphs)
        return np.concatenate(
            [np.full(n, np.nan) if x is None else x for x, n in zip(parts, lengths)]
        )

    @cached_property
    def scores(self) -> np.ndarray:
        return np.nan_to_num(self._optional("scores", "labels"), nan=1.0)

    @cached_property
    def clipped_boxes(self) -> np.ndarray:
        """Within the last pixel of the image. An unknown size clips nothing."""
        sizes = np.array([(g.width or np.nan, g.height or np.nan) * 2 for g in self.graphs])
        last = sizes[self.box_image] - 1
        return np.where(np.isnan(last), self.boxes, np.minimum(self.boxes.clip(min=0), last))

    @cached_property
    def pair_image(self) -> np.ndarray:
        return self._image_of("pairs")

    @cached_property
    def pair_starts(self) -> np.ndarray:
        """(images + 1,)."""
        return np.searchsorted(self.pair_image, np.arange(len(self.graphs) + 1))

    @cached_property
    def pairs(self) -> np.ndarray:
        return self._join("pairs") + self.box_starts[self.pair_image, None]

    @cached_property
    def pair_scores(self) -> np.ndarray:
        return self.scores[self.pairs[:, 0]] * self.scores[self.pairs[:, 1]]

    @cached_property
    def probs(self) -> np.ndarray | None:
        """(pairs, predicates). In one chunk, all graphs with pairs have them, or none does."""
        parts = [graph.predicate_probs for graph in self.graphs if len(graph.pairs)]
        if not parts or parts[0] is None or parts[0].shape[1] == 1:
            return None
        return np.concatenate([part[:, :-1] for part in parts if part is not None])

    @cached_property
    def _triplet_pairs(self) -> np.ndarray:
        return self._join("triplet_pairs") + self.pair_starts[self._image_of("predicates")]

    def _rows(self, pairs: np.ndarray, predicates: np.ndarray, scores: np.ndarray) -> Rows:
        subjects, objects = self.pairs[pairs].T
        return Rows(self.pair_image[pairs], subjects, objects, predicates, scores)

    @cached_property
    def triplets(self) -> Rows:
        """As stored. A missing score is that of the boxes, times the probability if known."""
        pairs, predicates = self._triplet_pairs, self._join("predicates")
        scores = self._optional("triplet_scores", "predicates")
        if (missing := np.isnan(scores)).any():
            probs = 1.0 if self.probs is None else self.probs[pairs, predicates]
            scores = np.where(missing, self.pair_scores[pairs] * probs, scores)
        return self._rows(pairs, predicates, scores)

    @cached_property
    def pair_form(self) -> Rows:
        """Each pair's best predicate. With `probs`, row i is pair i."""
        if self.probs is None:  # each pair's best triplet stands for it
            triplets = self.triplets
            order = np.lexsort((triplets.predicates, -triplets.scores, self._triplet_pairs))
            return triplets[order[np.unique(self._triplet_pairs[order], return_index=True)[1]]]
        pairs, best = np.arange(len(self.probs)), self.probs.argmax(axis=1)
        return self._rows(pairs, best, self.pair_scores * self.probs[pairs, best])

    @cached_property
    def triplet_form(self) -> Rows:
        """The triplets. In an image that has only pairs, their best predicates stand in."""
        triplets = self.triplets
        bare = np.bincount(triplets.image, minlength=len(self.graphs))[self.pair_image] == 0
        if self.probs is None or not bare.any():
            return triplets
        columns = zip(vars(triplets).values(), vars(self.pair_form[bare]).values())
        rows = Rows(*map(np.concatenate, columns))
        return rows[np.argsort(rows.image, kind="stable")]

    @cached_property
    def attributes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The box, the id and the score of each attribute."""
        owners, ids = self._join("attributes").T
        scores = np.nan_to_num(self._optional("attribute_scores", "attributes"), nan=1.0)
        return owners + self.box_starts[self._image_of("attributes")], ids, scores


@dataclass
class Chunk:
    """Some images' truth and predictions, in one vocabulary and the same units.

    `numbers` gives each image's place in the whole dataset; -1 if the truth lacks it.
    """

    truth: Graphs
    predicted: Graphs
    numbers: np.ndarray
    names: Vocabulary

    def __len__(self) -> int:
        return len(self.numbers)

    def count(self, image: np.ndarray) -> np.ndarray:
        """(images,): how often each occurs in `image`."""
        return np.bincount(image, minlength=len(self))

    def class_pairs(self, side: Graphs, rows: Rows) -> np.ndarray:
        """A number for each row's image, subject class and object class."""
        classes = len(self.names.objects)
        return (rows.image * classes + side.labels[rows.subjects]) * classes + side.labels[
            rows.objects
        ]

    def label_triples(self, side: Graphs, rows: Rows) -> np.ndarray:
        """A number for each row's image and label triple."""
        return self.class_pairs(side, rows) * len(self.names.predicates) + rows.predicates

    def without_discarded(self, rows: Rows) -> Rows:
        return rows[not_discarded(rows.predicates, self.names)]
