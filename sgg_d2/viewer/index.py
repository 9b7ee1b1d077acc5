"""What searching, sorting and statistics need of a whole dataset, read in one pass."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..analysis.misses import judge
from ..analysis.tables import Table
from ..dataset import SceneGraphDataset
from ..datasets.runs import Run
from ..transforms.renaming import plain_name
from ..utils.errors import InputError

# Each search field, and the kind of names that it takes.
FIELDS = {
    "subject": "objects",
    "predicate": "predicates",
    "object": "objects",
    "attribute": "attributes",
}
_NAMES_LISTED = 200


class Index:
    """Tables whose first column is the image's row.

    Attributes:
        boxes: (N, 2) with the class. attributes: (A, 3) with its box's class, and its id.
        triplets: (T, 4) with the subject's class, the predicate and the object's class.
        ranks: for each run, (T,) the rank that hits each triplet.
        problems: what is wrong with each row that could not be read.
    """

    def __init__(
        self,
        truth: SceneGraphDataset,
        runs: Sequence[Run],
        report: Callable[[float], None] = lambda share: None,
    ) -> None:
        self.vocabulary, self.ids, self.problems = truth.vocabulary, [""] * len(truth), list[str]()
        parts: dict[object, list[np.ndarray]] = defaultdict(list)
        for row in range(len(truth)):
            report(row / len(truth))
            try:
                graph = truth[row]
                ranks = [judge(graph, run.of(graph), run.limit).ranks for run in runs]
            except InputError as error:
                self.problems.append(str(error))
                continue
            self.ids[row], labels, (s, o, predicates) = (
                graph.image_id,
                graph.labels,
                graph.relations.T,
            )
            owners, attributes = graph.attributes.T
            for key, columns in (
                ("boxes", [labels]),
                ("attributes", [labels[owners], attributes]),
                ("triplets", [labels[s], predicates, labels[o]]),
            ):
                parts[key].append(np.array([np.full(len(columns[0]), row), *columns], np.int32).T)
            for number, own in enumerate(ranks):
                parts[number].append(own)

        def joined(key: object, *shape: int) -> np.ndarray:
            return np.concatenate([np.zeros((0, *shape), np.int32), *parts[key]])

        self.boxes, self.attributes = joined("boxes", 2), joined("attributes", 3)
        self.triplets, self.ranks = joined("triplets", 4), [joined(x) for x in range(len(runs))]

    def _named(self, field: str, text: str, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` have the name or, if no name is exactly that, contain it."""
        names = list(map(plain_name, getattr(self.vocabulary, FIELDS[field])))
        wanted = plain_name(text)
        fits = [x == wanted for x in names] if wanted in names else [wanted in x for x in names]
        return np.array(fits, dtype=bool)[ids]

    def _triplets(self, query: Mapping[str, str]) -> np.ndarray:
        fitting = np.ones(len(self.triplets), dtype=bool)
        for column, field in enumerate(("subject", "predicate", "object"), start=1):
            if query.get(field):
                fitting &= self._named(field, query[field], self.triplets[:, column])
        return fitting

    def search(self, query: Mapping[str, str]) -> np.ndarray:
        """The rows in which one triplet fits the query's fields, and one box has its attribute."""
        rows = np.flatnonzero([query.get("id", "") in image_id for image_id in self.ids])
        if any(map(query.get, ("subject", "predicate", "object"))):
            found = self.triplets[self._triplets(query), 0]
            if not len(self.triplets) and not query.get("predicate"):  # a file of boxes alone
                name = query.get("subject") or query["object"]
                found = self.boxes[self._named("object", name, self.boxes[:, 1]), 0]
            rows = rows[np.isin(rows, found)]
        if text := query.get("attribute"):
            having = self._named("attribute", text, self.attributes[:, 2])
            rows = rows[np.isin(rows, self.attributes[having, 0])]
        return rows

    def by_recall(self, rows: np.ndarray, run: int, k: int, worst: bool) -> np.ndarray:
        """Among equals, those with more triplets come first. Those with none come last."""
        images, size = self.triplets[:, 0], len(self.ids)
        true = np.bincount(images, minlength=size)[rows]
        recall = np.bincount(images, self.ranks[run] < k, size)[rows] / true.clip(min=1)
        return rows[np.lexsort((-true, recall if worst else -recall, true == 0))]

    def statistics(self) -> list[Table]:
        images, used = len(self.ids), {"objects": self.boxes[:, 1]}
        used.update(predicates=self.triplets[:, 2], attributes=self.attributes[:, 2])
        totals = [
            [what, len(ids), f"{len(ids) / max(images, 1):.1f}", len(np.unique(ids))]
            for what, ids in zip(("boxes", "triplets", "attributes"), used.values())
        ]
        columns = ["", "Count", "An image", "Names in use"]
        tables = [Table("totals", f"{images:,} images", columns, totals, self.problems[:10])]
        for kind, ids in used.items():
            names = getattr(self.vocabulary, kind)
            counts = np.bincount(ids, minlength=len(names))
            order = np.argsort(-counts, kind="stable")[:_NAMES_LISTED]
            rows = [[names[i], int(counts[i]), counts[i] / len(ids)] for i in order if counts[i]]
            if rows:
                cut = (
                    [f"the commonest {_NAMES_LISTED}"]
                    if counts.astype(bool).sum() > len(rows)
                    else []
                )
                tables.append(Table(kind, kind.capitalize(), ["Name", "Count", "Share"], rows, cut))
        return tables
