"""Open a file of a language model's answers, in the names and the pixels of the ground truth.

docs/evaluation.md describes the files. `answer_text.py` reads the text of one answer.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product, starmap
from pathlib import Path
from typing import Any, NamedTuple

import inflection
import numpy as np

from ..graph.boxes import iou, is_inverted
from ..graph.dataset import InMemoryDataset, SceneGraphDataset
from ..graph.renaming import ClassMapper, plain_name
from ..graph.scene_graph import Answer, Fault, SceneGraph
from ..graph.vocabulary import KINDS, Vocabulary
from ..utils.arrays import pixel_count
from ..utils.errors import InputError, abbreviate, brief, check_choice, located
from ..utils.files import StrPath, parse_json, plain_stem, plain_suffix, read_start, read_text
from .answer_text import OBJECT_LISTS, ParsedAnswer, parse_answer
from .formats import detect_format, jsonl
from .formats.base import to_corners
from .formats.keys import BOX_KEYS, GRAPH_KEYS, IMAGE_FILE_KEYS, RELATION_KEYS, first_value
from .formats.plain import json_entries
from .formats.records import as_dict, as_id
from .formats.text import MAX_NORMALIZED
from .joining import ImageName, image_names, match_images, on_images_of
from .open import open_predictions
from .outputs import is_output_folder

COORDINATES_HELP = (
    "the unit is pixels, fractions, thousandths, resized or a size such as 448x448, and the order "
    "xyxy, yxyx, xywh or cxcywh; default: xyxy in pixels, or resized if the records state a size"
)
_TEXT_KEYS = (
    *("answer", "response", "output", "model_output", "completion", "generated_text"),
    *("prediction", "predict", "text"),
)
_GRAPH_PARTS = {*OBJECT_LISTS, *RELATION_KEYS, *GRAPH_KEYS}
_TEXT_SUFFIXES = (".txt", ".md")
# The numbers that stand for an image's whole width and height. None depends on the image.
_UNITS = {"pixels": None, "thousandths": (1000, 1000), "fractions": (1, 1), "resized": None}
_ORDERS = ("xyxy", "yxyx", "xywh", "cxcywh")
_SAMPLED_IMAGES = 100
_LISTED_NAMES = 20


class AnswerOptions(NamedTuple):
    """The options of `open_answers`."""

    coordinates: str | None = None
    aliases: StrPath | None = None


class _Record(NamedTuple):
    """One image's answer. `size` is that of the image that the model saw, if the file gives it."""

    place: str
    image: ImageName
    text: str
    size: tuple[int, int] | None


class _Coordinates(NamedTuple):
    unit: str = "pixels"
    order: str = "xyxy"

    @classmethod
    def parse(cls, text: str) -> "_Coordinates":
        unit, _, order = text.lower().replace(" ", "").partition(",")
        if not re.fullmatch(r"[1-9]\d{0,8}x[1-9]\d{0,8}", unit):
            check_choice("the coordinates' unit", unit, [*_UNITS, "WIDTHxHEIGHT"])
        check_choice("the coordinates' order", order or "xyxy", _ORDERS)
        return cls(unit, order or "xyxy")

    @classmethod
    def default(cls, records: "Sequence[_Record | _Sample]") -> "_Coordinates":
        return cls("resized" if any(x.size for x in records) else "pixels")

    def convert(
        self, boxes: np.ndarray, size: tuple[int, int] | None, truth: SceneGraph
    ) -> tuple[np.ndarray, bool]:
        """Return (N, 4) corners, in the image's pixels if possible, and whether they are 0..1."""
        extent = _UNITS[self.unit] if self.unit in _UNITS else self.unit.split("x")
        corners = np.column_stack(to_corners((*boxes.T,), self.order)).astype(float)
        if not (scale := size if self.unit == "resized" else extent):
            return corners, False
        target = np.tile(truth.size or (1, 1), 2)
        return corners * target / np.array([*scale] * 2, float), not truth.size


class _Sample(NamedTuple):
    """An image's (N, 4) boxes as they were written, their (N,) true class ids, and its truth."""

    boxes: np.ndarray
    labels: np.ndarray
    size: tuple[int, int] | None
    truth: SceneGraph


class _Names:
    """Maps the names of one kind to the ground truth's, and counts those that have no match."""

    def __init__(self, kind: str, known: Vocabulary, aliases: StrPath | None) -> None:
        self.unmatched: Counter[str] = Counter()
        self._known = getattr(known, kind)
        self._mapper = ClassMapper(Vocabulary(self._known), aliases)
        self._is_noun = kind == "objects"
        self._found: dict[str, tuple[str, bool]] = {}

    def __call__(self, name: str) -> str:
        if name not in self._found:
            # An id such as "goat.1" has its class in front of its number.
            stem = re.sub(r"(?<=[^\d\s._#-])[\s._#-]*\d+$", "", name) if self._is_noun else name
            plain = plain_name(stem).rstrip(".") or name
            forms = [name, stem, plain]
            if self._is_noun:
                # The library's rules miss "leaves" and "cookies".
                forms += [inflection.singularize(plain), re.sub("ves$", "f", plain)]
                forms += [plain.removesuffix("s"), inflection.pluralize(plain)]
            ids = [index for index in self._mapper.ids(forms) if index >= 0]
            self._found[name] = (self._known[ids[0]], True) if ids else (plain, False)
        result, is_known = self._found[name]
        self.unmatched.update([] if is_known else [result])
        return result


def open_answers(
    path: StrPath,
    truth: SceneGraphDataset,
    coordinates: str | None = None,
    aliases: StrPath | None = None,
) -> SceneGraphDataset:
    """Open a language model's answers for `evaluate`. A fault in an answer raises no error.

    Args:
        path: JSON Lines, a JSON file, or a folder with a file for each image.
        truth: The ground truth, to whose images, names and pixels the answers are mapped.
        coordinates: The boxes' unit and, after a comma, their order, as in "thousandths,yxyx".
        aliases: A file with one group of synonyms on each line.

    Returns:
        A graph for each answer. Its field `answer` has the text and the faults.
    """
    path = Path(path)
    return _dataset(path, list(_records(path, _answer_in)), truth, coordinates, aliases)


def _dataset(
    path: Path,
    records: list[_Record],
    truth: SceneGraphDataset,
    coordinates: str | None = None,
    aliases: StrPath | None = None,
) -> SceneGraphDataset:
    convention = _Coordinates.parse(coordinates) if coordinates else _Coordinates.default(records)
    if all(record.text == "{}" for record in records):
        raise InputError(f'{path}: no record has an answer; put the text under "answer"')
    matches = match_images(image_names(truth), [record.image for record in records])
    true_ids = {row: image_id for image_id, row in matches.items()}
    names = {kind: _Names(kind, truth.vocabulary, aliases) for kind in KINDS}
    answers = [_renamed(parse_answer(record.text), names) for record in records]
    unmatched = {kind: dict(x.unmatched.most_common()) for kind, x in names.items()}
    vocabulary = truth.vocabulary.union(Vocabulary.of_used(**unmatched))

    graphs, samples, scored = [], [], []
    for record, answer in zip(records, answers):
        if coordinates and convention.unit == "resized" and not record.size:
            raise InputError(f'{record.place}: resized coordinates need a "width" and a "height"')
        unknown = SceneGraph.empty(image_id=record.image.id, image_path=record.image.path)
        gt = truth.get(true_ids[record.image.id]) if record.image.id in true_ids else unknown
        assert gt is not None
        with located(record.place):
            graphs.append(_graph(record, answer, convention, gt, vocabulary))
        if gt is not unknown:
            scored.append(graphs[-1])
            has_box = [x.box is not None for x in answer.objects]
            boxes = np.reshape([x.box for x in answer.objects if x.box], (-1, 4))
            samples += [_Sample(boxes, graphs[-1].labels[has_box], record.size, gt)] * any(has_box)

    dataset = InMemoryDataset(graphs, path, [record.place for record in records])
    dataset.answers, dataset.notes = _summary(scored, len(truth.positions), unmatched)
    if samples:
        dataset.unusable_boxes = _misfit(samples, convention, is_stated=coordinates is not None)
    elif any(len(graph.boxes) for graph in scored):
        dataset.unusable_boxes = "the answers have no boxes; score them with --protocol names"
    return on_images_of(truth, dataset)


def _renamed(answer: ParsedAnswer, names: Mapping[str, _Names]) -> ParsedAnswer:
    answer.objects = [
        x._replace(
            name=names["objects"](x.name), attributes=(*map(names["attributes"], x.attributes),)
        )
        for x in answer.objects
    ]
    answer.relations = [(s, o, names["predicates"](p), x) for s, o, p, x in answer.relations]
    return answer


def _graph(
    record: _Record,
    answer: ParsedAnswer,
    convention: _Coordinates,
    gt: SceneGraph,
    names: Vocabulary,
) -> SceneGraph:
    objects, relations = answer.objects, answer.relations
    written = np.reshape([x.box or (0, 0, 0, 0) for x in objects], (-1, 4))
    boxes, normalized = convention.convert(written, record.size, gt)
    inverted = np.flatnonzero(is_inverted(boxes))
    boxes[inverted] = 0
    details = [f"{objects[i].name} {written[i].tolist()} ends before it starts" for i in inverted]
    faults = (*answer.faults, *(Fault("bad box", detail) for detail in details))

    def all_or_none(scores: list[float | None]) -> list[float | None] | None:
        return scores if scores and None not in scores else None

    predicates = names.ids("predicates", [x[2] for x in relations])
    attributes = [(i, name) for i, x in enumerate(objects) for name in x.attributes]
    return SceneGraph.from_relations(
        [(*x[:2], predicate) for x, predicate in zip(relations, predicates)],
        vocabulary=names,
        image_id=gt.image_id,
        image_path=gt.image_path,
        width=gt.width,
        height=gt.height,
        normalized=normalized if boxes.any() else gt.normalized,
        boxes=boxes,
        labels=names.ids("objects", [x.name for x in objects]),
        scores=all_or_none([x.score for x in objects]),
        attributes=[(i, *names.ids("attributes", [name])) for i, name in attributes],
        triplet_scores=all_or_none([x[3] for x in relations]),
        answer=Answer(record.text, faults),
    )


def _summary(
    graphs: list[SceneGraph], num_images: int, unmatched: Mapping[str, dict[str, int]]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the counts for the result of `evaluate`, and the same as sentences."""
    faults = [graph.answer.faults for graph in graphs if graph.answer]
    counts = Counter(fault.kind for of_image in faults for fault in of_image)
    counts["no answer"] = num_images - len(graphs)
    valid = faults.count(())
    share = valid / max(num_images, 1)
    summary = {"valid": share, "faults": dict((+counts).most_common())}
    notes = [f"{valid:,} of {num_images:,} images ({share:.0%}) have a valid answer"]
    if +counts:
        listed = ", ".join(f"{kind} {count:,}" for kind, count in (+counts).most_common())
        notes.append(f"faults: {listed}; what they lose counts as missed")
    for kind, found in unmatched.items():
        if found:
            listed = abbreviate([f"{brief(name)} ({count:,})" for name, count in found.items()])
            notes.append(f"the ground truth has no {KINDS[kind]} named {listed}; see --aliases")
    commonest = {kind: dict(islice(x.items(), _LISTED_NAMES)) for kind, x in unmatched.items()}
    return {**summary, "unmatched": commonest}, tuple(notes)


def _misfit(samples: Sequence[_Sample], convention: _Coordinates, is_stated: bool) -> str | None:
    """Return a message if the boxes are plainly not in these coordinates, or else None.

    That is so if other coordinates put many times as many boxes on true ones of their class. If
    the user stated none, it is also so if many boxes leave their images, or all are tiny.
    """
    samples = samples[:: max(len(samples) // _SAMPLED_IMAGES, 1)]
    total = sum(len(sample.boxes) for sample in samples)

    def count_fitting(coordinates: _Coordinates) -> int:
        count = 0
        for boxes, labels, size, truth in samples:
            corners, normalized = coordinates.convert(boxes, size, truth)
            if truth.normalized and truth.size:
                corners, normalized = corners / (truth.size * 2), True
            rows, gt_rows = np.nonzero(
                (labels[:, None] == truth.labels) & (normalized == truth.normalized)
            )
            count += len(set(rows[iou(corners[rows], truth.boxes[gt_rows], extra=0) >= 0.5]))
        return count

    needed = max(4 * count_fitting(convention), total / 10, 2)
    if needed < total:
        units = dict.fromkeys([convention.unit, *_UNITS])
        best = max(starmap(_Coordinates, product(units, _ORDERS)), key=count_fitting)
        if (count := count_fitting(best)) > needed:
            return (
                f"{count_fitting(convention)} of {total:,} sampled boxes lie on a true box as "
                f"{','.join(convention)}, but {count:,} do with --coordinates {','.join(best)}"
            )
    if is_stated:
        return None
    stray = 0
    for boxes, _, size, truth in samples:
        limits = np.tile(size or truth.size or (np.inf, np.inf), 2)
        is_tiny = boxes.max() <= MAX_NORMALIZED and not truth.normalized
        stray += ((boxes > 1.1 * limits).any(axis=1) | is_tiny).sum()
    if stray > max(total / 3, 2):
        return (
            f"as pixels, {stray:,} of {total:,} sampled boxes leave their images or are tiny; "
            f"state --coordinates, where {COORDINATES_HELP}"
        )
    return None


def _entries(path: Path) -> Iterator[tuple[str, Any, str | None]]:
    """Yield each record's place, its JSON or its text, and its image if the record names none."""
    entry: Any
    if path.is_dir():
        for file in sorted(path.iterdir()):
            if plain_suffix(file) in (".json", *_TEXT_SUFFIXES) and file.name[0] != ".":
                entry = text = read_text(file)
                with suppress(InputError):  # The model itself may have written the file.
                    entry = as_dict("it", parse_json(text.encode()))
                yield str(file), entry, plain_stem(file)
        return
    for place, entry, stem in json_entries(path):
        if stem is None or as_dict(place, entry).keys() & {"objects", *_TEXT_KEYS}:
            yield place, entry, stem
        else:  # The whole file maps images to answers.
            yield from ((f"{path}, key {brief(key)}", x, key) for key, x in entry.items())


def _records(path: Path, content_of: Callable[[dict], Any]) -> Iterator[_Record]:
    for place, entry, default_id in _entries(path):
        with located(place):
            if not isinstance(entry, dict):
                entry = {"answer": entry}
            file = first_value(entry, IMAGE_FILE_KEYS)
            file = file if isinstance(file, str) else None
            image_id = first_value({**entry, "": file or default_id}, ("image_id", "id", ""))
            if image_id is None:
                raise InputError('it has neither an "id" nor an "image"')
            image = ImageName(as_id("its id", image_id), file and str(path.parent / file))
            content = content_of(entry)
            if isinstance(content, list) and len(content) == 1 and isinstance(content[0], str):
                (content,) = content  # as `batch_decode` returns it
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            yield _Record(place, image, text, _stated_size(entry))


def _answer_in(entry: dict) -> Any:
    """Return the model's part of a record, which may hold the ground truth too."""
    keys = _text_keys(entry)
    if len(rivals := keys + ["objects"] * ("objects" in entry)) > 1:
        raise InputError(f"the answer could be under any of {abbreviate(rivals)}; keep the model's")
    if keys:
        return entry[keys[0]]
    if entry.keys().isdisjoint(("id", "image_id", *IMAGE_FILE_KEYS)):  # The model wrote all of it.
        return entry
    return _graph_parts(entry)


def _graph_parts(entry: dict) -> dict:
    return {key: x for key, x in entry.items() if key.lower().replace(" ", "_") in _GRAPH_PARTS}


def _text_keys(entry: dict) -> list[str]:
    keys = [key for key in _TEXT_KEYS if isinstance(entry.get(key), (str, list, dict))]
    # Beside an answer, a graph or a box, "text" is a prompt or a caption.
    if len(keys) > 1 or _graph_parts(entry) or entry.keys() & BOX_KEYS:
        return [key for key in keys if key != "text"]
    return keys


def _stated_size(entry: dict) -> tuple[int, int] | None:
    sides = [first_value(entry, (f"input_{side}", side)) for side in ("width", "height")]
    size = entry.get("box_scale") or sides  # as R1-SGG stores it
    if not isinstance(size, list) or len(size) != 2:
        raise InputError(f'"box_scale" must be a width and a height, not {brief(size)}')
    width, height = map(pixel_count, ("width", "height"), size)
    return (width, height) if width and height else None


def _is_raw_text(path: Path) -> bool:
    """Return whether one of the first records of a file or folder holds an answer's text."""
    if path.is_file():
        # This spares parsing a large file of another format.
        keys = "|".join(_TEXT_KEYS).encode()
        is_likely = re.search(rb'"(%s)"\s*:|\A\W*"[^"]*"\s*:\s*"' % keys, read_start(path))
        if not is_likely or plain_suffix(path) not in (".json", *jsonl.SUFFIXES):
            return False
    elif not path.is_dir() or is_output_folder(path):
        return False
    with suppress(InputError):
        for _, entry, _ in islice(_entries(path), _SAMPLED_IMAGES):  # a request may have failed
            if not isinstance(entry, dict):
                return isinstance(entry, str) and _format_of(path) is None
            if entry.get("format") == jsonl.FORMAT:
                return False
            if _text_keys(entry):
                return True
    return False


def _format_of(path: Path) -> str | None:
    with suppress(InputError):
        return detect_format(path)
    return None


def _is_plain_json(path: Path) -> bool:
    """Return whether a file or folder is JSON in no format that only a program writes."""
    if path.is_dir():
        return _format_of(path) == "plain"
    if not path.is_file() or plain_suffix(path) not in (".json", *jsonl.SUFFIXES):
        return False
    has_our_header = jsonl.FORMAT.encode() in read_start(path)
    return not has_our_header and _format_of(path) in (None, "plain", "jsonl")


def _commonest_spellings(names: list[str]) -> set[str]:
    """Return one spelling for each `plain_name` in `names`."""
    return set({plain_name(x): x for x, _ in reversed(Counter(names).most_common())}.values())


def open_box_free_truth(path: Path) -> SceneGraphDataset | None:
    """Open ground truth that is JSON without any box, or return None if the file is not that."""
    may_have_boxes = not path.is_file() or re.search(rb'box\w*"\s*:', read_start(path))
    if may_have_boxes or not _is_plain_json(path):
        return None
    records = list(_records(path, lambda x: _graph_parts(x) or first_value(x, _TEXT_KEYS) or x))
    # Its names keep their commonest spelling, but not the number of an id such as "goat.1".
    parsed = [parse_answer(record.text) for record in records]
    used = {
        "objects": [re.sub(r"[._#]\d+$", "", obj.name) for x in parsed for obj in x.objects],
        "predicates": [predicate for x in parsed for _, _, predicate, _ in x.relations],
        "attributes": [name for x in parsed for obj in x.objects for name in obj.attributes],
    }
    names = Vocabulary.of_used(**{kind: _commonest_spellings(x) for kind, x in used.items()})
    images = [SceneGraph.empty(image_id=x.image.id, vocabulary=names) for x in records]
    truth = _dataset(path, records, InMemoryDataset(images, path, [x.place for x in records]))
    for index, graph in enumerate(truth):
        for fault in graph.answer.faults if graph.answer else ():
            raise InputError(f"{truth.place(index)}: {fault.kind}: {fault.detail}")
    truth.notes, truth.declares_vocabulary = (), False
    return truth


def open_any_predictions(
    path: Path, truth: SceneGraphDataset, options: AnswerOptions | None
) -> SceneGraphDataset:
    """Open raw text as answers, plain JSON too if there are `options`, and the rest strictly."""
    is_plain = _is_plain_json(path)
    if (is_plain and options) or _is_raw_text(path):
        return open_answers(path, truth, *options or ())
    try:
        predictions = open_predictions(path, truth)
    except InputError as error:
        hint = "; if a language model wrote it, count its faults as misses with --answers"
        raise type(error)(f"{error}{hint * is_plain}") from None
    with suppress(InputError):  # A bad row is reported when it is scored.
        if samples := list(islice(_samples(predictions, truth), _SAMPLED_IMAGES * is_plain)):
            predictions.unusable_boxes = _misfit(samples, _Coordinates.default(samples), True)
    return predictions


def _samples(predictions: SceneGraphDataset, truth: SceneGraphDataset) -> Iterator[_Sample]:
    true_ids = predictions.vocabulary.positions_in(truth.vocabulary, "objects")
    for graph in predictions.distinct():
        if (gt := truth.get(graph.image_id)) is not None and not graph.normalized:
            yield _Sample(graph.boxes, true_ids[graph.labels], graph.size, gt)
