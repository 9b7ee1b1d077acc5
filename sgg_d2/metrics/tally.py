"""What is kept of scored images: a few numbers for each ground-truth item or detection."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

Columns = dict[str, np.ndarray]  # A table, as named columns of equal length.


@dataclass
class Tally:
    """Named tables and counts, which grow batch by batch and can be merged across processes.

    Attributes:
        pieces: Each table in pieces, one from each batch. Every table has a column "image", which
            holds the image's number in the whole dataset.
        counts: Named counts, such as that of "skipped" images.
        image_ids: The id of each predicted image, and its position among the predictions.
    """

    pieces: dict[str, list[Columns]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)
    image_ids: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, **columns: np.ndarray) -> None:
        """Append rows to the table `name`. Integers are stored as int32, to save memory."""
        narrow = {k: v.astype(np.int32) if v.dtype == np.int64 else v for k, v in columns.items()}
        self.pieces[name].append(narrow)

    def add_detections(self, name: str, group: np.ndarray, **columns: np.ndarray) -> None:
        """Append rows to a large table, each in a `group` such as its class.

        The table is read one group at a time, so that no copy of the whole is ever made.
        """
        group = group.astype(np.int16) if group.max(initial=0) < 2**15 - 1 else group
        order = np.argsort(group, kind="stable")
        self.add(name, group=group[order], **{key: value[order] for key, value in columns.items()})

    def table(self, name: str) -> Columns:
        """Return a whole table, sorted by image so that the order of reading changes no digit."""
        return _concatenate_by_image(self.pieces[name])

    def group(self, name: str, group: int) -> Columns:
        """Return one group of a table from `add_detections`, sorted by image."""
        bounds = np.array([group, group + 1], dtype=np.int32)
        pieces = []
        for piece in self.pieces[name]:
            start, end = piece["group"].searchsorted(bounds)
            pieces.append({key: x[start:end] for key, x in piece.items() if key != "group"})
        return _concatenate_by_image(pieces)

    def merge(self, other: "Tally") -> None:
        """Add the tally of other images to this one."""
        for name, pieces in other.pieces.items():
            self.pieces[name] += pieces
        self.counts.update(other.counts)
        self.image_ids.update(other.image_ids)


def _concatenate_by_image(pieces: list[Columns]) -> Columns:
    order = np.argsort(np.concatenate([piece["image"] for piece in pieces]), kind="stable")
    return {key: np.concatenate([piece[key] for piece in pieces])[order] for key in pieces[0]}
