"""An Open Images challenge submission: one image a line, with its triplets in one string."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...dataset import SceneGraphDataset, in_one_vocabulary
from ...graph import SceneGraph
from ...transforms.attribute_triplets import IS, vocabulary_with_is, with_is_rows
from ...utils.errors import InputError, located
from ...utils.files import StrPath, atomic_write, decode_text
from ...vocabulary import Vocabulary
from ..text.csv import delimiter_of, number
from ..text.lines import LineFile
from .reader import Row, read_vocabulary, to_graph, used_labels

HEADER = ("ImageId", "PredictionString")
_FIELDS = 12  # score, label, x1, y1, x2, y2, label, x1, y1, x2, y2, predicate


class Submission(SceneGraphDataset):
    """Takes `vocabulary`, or else the names in the description files beside it."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path, self._lines = path, LineFile(path)
        with located(self._lines.place(0)):
            header = decode_text(self._lines[0])
            self._delimiter = delimiter_of(header)
            names = [cell.strip('" ').lower() for cell in header.split(self._delimiter)]
            if not all(name.lower() in names for name in HEADER):
                raise InputError(f"the header must have the columns {' and '.join(HEADER)}")
        self._columns = [names.index(name.lower()) for name in HEADER]

        # An "is" row on two different boxes is no attribute, and stays a triplet.
        rows, marks = [], (self._delimiter + ' "').encode()
        odd_is = False
        for row in range(1, len(self._lines)):
            if line := self._lines[row].strip(marks):
                rows.append(row)
                odd_is = odd_is or _has_odd_is_row(line.split(self._delimiter.encode()))
        self._rows = np.array(rows, dtype=np.int64)
        if vocabulary is None:
            used = used_labels(row for index in range(len(self)) for row in self._parse(index))
            vocabulary = read_vocabulary(path.parent, used)
        widened = vocabulary_with_is(vocabulary).union(Vocabulary(predicates=[IS]))
        self.vocabulary = widened if odd_is else vocabulary

    def __len__(self) -> int:
        return len(self._rows)

    def place(self, index: int) -> str:
        return self._lines.place(self._rows[index])

    def _cells(self, index: int) -> list[str]:
        # Not the csv module: these cells hold no delimiter, and are often beyond its size limit.
        with located(self.place(index)):
            cells = decode_text(self._lines[self._rows[index]]).split(self._delimiter)
        return [cells[i].strip('" ') if i < len(cells) else "" for i in self._columns]

    def _read_id(self, index: int) -> str:
        return self._cells(index)[0]

    def _parse(self, index: int) -> list[Row]:
        words = self._cells(index)[1].split()
        if len(words) % _FIELDS:
            raise InputError(f"{self.place(index)}: {len(words)} values are no multiple of 12")
        rows: list[Row] = []
        for start in range(0, len(words), _FIELDS):
            score, subject, *rest, predicate = words[start : start + _FIELDS]
            other = rest.pop(4)
            try:
                sides = tuple(number("a coordinate", word) for word in rest)
                if max(sides) > 1.5:
                    raise InputError(
                        f"boxes must be normalised to 0..1, and one has {max(sides):g}"
                    )
                value = number("the score", score)
            except InputError as error:
                raise InputError(f"{self.place(index)}: triplet {len(rows)}: {error}") from None
            rows.append(Row(subject, sides[:4], other, sides[4:], predicate, value))
        return rows

    def _read(self, index: int) -> SceneGraph:
        rows, image_id = self._parse(index), self._read_id(index)
        if not self.vocabulary.attributes:  # then they are classes, or unknown
            rows = [row._replace(as_triplet=True) for row in rows]
        with located(self.place(index)):
            return to_graph(rows, self.vocabulary, scored=True, image_id=image_id)


def _has_odd_is_row(cells: list[bytes]) -> bool:
    words = max(cells, key=len).strip(b'" ').split()
    ends = (i for i in range(_FIELDS - 1, len(words), _FIELDS) if words[i] == b"is")
    return any(words[i - 9 : i - 5] != words[i - 4 : i] for i in ends)


def write_submission(
    path: StrPath, graphs: Iterable[SceneGraph], *, vocabulary: Vocabulary | None = None
) -> None:
    """Write predictions for the Open Images challenge, with attributes as `is` rows.

    Labels are written as their codes in `vocabulary`, which defaults to the graphs' own.
    """
    vocabulary, graphs = in_one_vocabulary(graphs, vocabulary)
    names = vocabulary_with_is(vocabulary)
    labels = [names.codes.get(name, name) for name in names.objects]
    with atomic_write(Path(path)) as raw:
        text = io.TextIOWrapper(raw, "utf-8", newline="", write_through=True)
        try:
            writer = csv.writer(text, lineterminator="\n")
            writer.writerow(HEADER)
            for graph in graphs:
                with located(f"image {graph.image_id!r}"):
                    string = _prediction_string(with_is_rows(graph, names), labels)
                    writer.writerow([_word(graph.image_id), string])
        finally:
            text.detach()


def _word(text: str) -> str:
    """The format cannot quote, and a spreadsheet would run a cell that starts like a formula."""
    if len(text.split()) != 1 or text[0] in "=+-@" or any(mark in text for mark in ',;"'):
        raise InputError(f"{text!r} cannot stand in a submission, which needs Open Images' codes")
    return text


def _prediction_string(graph: SceneGraph, labels: list[str]) -> str:
    if len(graph.boxes):
        graph = graph.in_units_of(replace(graph, normalized=True))
    scores = graph.triplet_scores
    assert scores is not None
    words = []
    for row in np.argsort(-scores, kind="stable"):
        words.append(repr(float(scores[row])))
        for end in graph.pairs[graph.triplet_pairs[row]]:
            words += [_word(labels[graph.labels[end]]), *map(repr, graph.boxes[end].tolist())]
        words.append(_word(graph.names.predicates[graph.predicates[row]]))
    return " ".join(words)
