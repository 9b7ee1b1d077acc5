"""An index of a whole dataset, read in one pass, for searching, sorting and statistics."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..analysis.misses import diagnose_image
from ..analysis.tables import ResultTable
from ..dataset import SceneGraphDataset
from ..datasets.runs import Run
from ..graph import SceneGraph
from ..transforms.renaming import plain_name
from ..utils.errors import InputError

# Each search field, and the part of the vocabulary that it searches.
SEARCH_FIELDS = {
    "subject": "objects",
    "predicate": "predicates",
    "object": "objects",
    "attribute": "attributes",
}
_TRIPLET_FIELDS = ("subject", "predicate", "object")
_MAX_NAMES_LISTED = 200


def hit_ranks(truth: SceneGraph, runs: Sequence[Run]) -> list[np.ndarray]:
    """Return, for each run, the rank that first hits each of an image's triplets, or NEVER."""
    return [diagnose_image(truth, run.prediction_for(truth), run.limit).ranks for run in runs]


class DatasetIndex:
    """The labels of a dataset's N boxes, A attributes and T triplets, as integer tables.

    Args:
        truth: The dataset.
        runs: The predictions by whose recall the images can be sorted.
        report_progress: Is called with the share of the images that have been read.

    Attributes:
        boxes: (N, 2) the image's row, and the class.
        attributes: (A, 3) the image's row, the box's class, and the attribute.
        triplets: (T, 4) the image's row, the subject's class, the predicate and the object's class.
        ranks: For each run, (T,) the rank that first hits each triplet.
        image_ids: The id of each row, or "" if the row could not be read.
        problems: The error message of each row that could not be read.
    """

    def __init__(
        self,
        truth: SceneGraphDataset,
        runs: Sequence[Run],
        report_progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        self.vocabulary = truth.vocabulary
        self.image_ids = [""] * len(truth)
        self.problems: list[str] = []
        # Each list starts with an empty piece, so that an empty dataset has the right shapes.
        boxes, attributes, triplets = ([np.zeros((0, width), np.int32)] for width in (2, 3, 4))
        ranks = [[np.zeros(0, np.int32)] for _ in runs]
        for row in range(len(truth)):
            report_progress(row / len(truth))
            try:
                graph = truth[row]
                image_ranks = hit_ranks(graph, runs)
            except InputError as error:
                self.problems.append(str(error))
                continue
            self.image_ids[row] = graph.image_id
            subjects, objects, predicates = graph.relations.T
            owners, attribute_ids = graph.attributes.T
            boxes.append(_table(row, graph.labels))
            attributes.append(_table(row, graph.labels[owners], attribute_ids))
            triplets.append(_table(row, graph.labels[subjects], predicates, graph.labels[objects]))
            for pieces, piece in zip(ranks, image_ranks):
                pieces.append(piece)
        self.boxes = np.concatenate(boxes)
        self.attributes = np.concatenate(attributes)
        self.triplets = np.concatenate(triplets)
        self.ranks = [np.concatenate(pieces) for pieces in ranks]

    def _matches(self, field: str, text: str, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the `ids` whose name is `text` or, if no name is, contains `text`."""
        names = list(map(plain_name, getattr(self.vocabulary, SEARCH_FIELDS[field])))
        text = plain_name(text)
        if text in names:
            return np.array([name == text for name in names], dtype=bool)[ids]
        return np.array([text in name for name in names], dtype=bool)[ids]

    def _rows_with_triplet(self, query: Mapping[str, str]) -> np.ndarray:
        if not len(self.triplets) and not query.get("predicate"):
            # In a file without any triplet, a subject or an object is searched among the boxes.
            name = query.get("subject") or query["object"]
            return self.boxes[self._matches("object", name, self.boxes[:, 1]), 0]
        matching = np.ones(len(self.triplets), dtype=bool)
        for column, field in enumerate(_TRIPLET_FIELDS, start=1):
            if query.get(field):
                matching &= self._matches(field, query[field], self.triplets[:, column])
        return self.triplets[matching, 0]

    def search(self, query: Mapping[str, str]) -> np.ndarray:
        """Return the rows that match the query's "id" and its SEARCH_FIELDS.

        Subject, predicate and object must match in one triplet. The attribute may be on any box.
        """
        rows = np.flatnonzero([query.get("id", "") in image_id for image_id in self.image_ids])
        if any(map(query.get, _TRIPLET_FIELDS)):
            rows = rows[np.isin(rows, self._rows_with_triplet(query))]
        if text := query.get("attribute"):
            matching = self._matches("attribute", text, self.attributes[:, 2])
            rows = rows[np.isin(rows, self.attributes[matching, 0])]
        return rows

    def by_recall(self, rows: np.ndarray, run_index: int, k: int, worst_first: bool) -> np.ndarray:
        """Return `rows` sorted by one run's recall at `k`.

        At equal recall, images with more triplets come first. Images without any come last.
        """
        images = self.triplets[:, 0]
        totals = np.bincount(images, minlength=len(self.image_ids))[rows]
        hits = np.bincount(images, self.ranks[run_index] < k, len(self.image_ids))[rows]
        recall = hits / totals.clip(min=1)
        return rows[np.lexsort((-totals, recall if worst_first else -recall, totals == 0))]

    def statistics(self) -> list[ResultTable]:
        """Return a table of totals, then the most frequent classes, predicates and attributes."""
        num_images = len(self.image_ids)
        ids_by_kind = {
            "objects": self.boxes[:, 1],
            "predicates": self.triplets[:, 2],
            "attributes": self.attributes[:, 2],
        }
        totals = [
            [heading, len(ids), f"{len(ids) / max(num_images, 1):.1f}", len(np.unique(ids))]
            for heading, ids in zip(("boxes", "triplets", "attributes"), ids_by_kind.values())
        ]
        title = f"{num_images:,} images"
        columns = ["", "Count", "Per image", "Names in use"]
        tables = [ResultTable("totals", title, columns, totals, self.problems[:10])]
        return tables + [self._frequencies(k, ids) for k, ids in ids_by_kind.items() if len(ids)]

    def _frequencies(self, kind: str, ids: np.ndarray) -> ResultTable:
        names = getattr(self.vocabulary, kind)
        counts = np.bincount(ids, minlength=len(names))
        order = np.argsort(-counts, kind="stable")[:_MAX_NAMES_LISTED]
        rows = [[names[i], int(counts[i]), counts[i] / len(ids)] for i in order if counts[i]]
        is_cut = np.count_nonzero(counts) > len(rows)
        notes = [f"only the {_MAX_NAMES_LISTED} most frequent are listed"] if is_cut else []
        return ResultTable(kind, kind.capitalize(), ["Name", "Count", "Share"], rows, notes)


def _table(row: int, *columns: np.ndarray) -> np.ndarray:
    """Stack one image's columns behind a column that holds its row."""
    return np.array([np.full(len(columns[0]), row), *columns], np.int32).T
