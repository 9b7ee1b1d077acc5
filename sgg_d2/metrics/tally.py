"""What is kept of scored images: a few numbers for each true item or detection."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

Table = dict[str, np.ndarray]


@dataclass
class Tally:
    """Tables in pieces, one from each chunk. Tallies of different images can be merged.

    Every table has a column "image": the image's number in the whole dataset.
    """

    pieces: dict[str, list[Table]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[str] = field(default_factory=Counter)
    image_ids: dict[str, int] = field(default_factory=dict)  # and where each was read

    def add(self, name: str, **columns: np.ndarray) -> None:
        narrow = {k: v.astype(np.int32) if v.dtype == np.int64 else v for k, v in columns.items()}
        self.pieces[name].append(narrow)

    def add_detections(self, name: str, group: np.ndarray, **columns: np.ndarray) -> None:
        """Rows that are read one group at a time, so that no copy of them all is ever made."""
        group = group.astype(np.int16) if group.max(initial=0) < 2**15 - 1 else group
        order = np.argsort(group, kind="stable")
        self.add(name, group=group[order], **{key: value[order] for key, value in columns.items()})

    def table(self, name: str) -> Table:
        """The whole table by image, so that no order of reading can change a digit."""
        return _by_image(self.pieces[name])

    def group(self, name: str, group: int) -> Table:
        """One group of a table from `add_detections`, by image."""
        pieces, bounds = [], np.array([group, group + 1], dtype=np.int32)
        for piece in self.pieces[name]:
            start, end = piece["group"].searchsorted(bounds)
            pieces.append({key: x[start:end] for key, x in piece.items() if key != "group"})
        return _by_image(pieces)

    def merge(self, other: "Tally") -> None:
        for name, pieces in other.pieces.items():
            self.pieces[name] += pieces
        self.counts.update(other.counts)
        self.image_ids.update(other.image_ids)


def _by_image(pieces: list[Table]) -> Table:
    order = np.argsort(np.concatenate([piece["image"] for piece in pieces]), kind="stable")
    return {key: np.concatenate([piece[key] for piece in pieces])[order] for key in pieces[0]}
