"""Find the objects and relations in the text that a language model wrote for one image.

Nothing here raises an error. What is wrong with an answer is recorded as one of its faults.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

import json_repair

from ..graph.scene_graph import Fault
from ..utils.errors import brief
from .formats.keys import BOX_KEYS, RELATION_KEYS, SCORE_KEYS, first_value

OBJECT_LISTS = ("objects", "entities", "nodes", "instances", "detections")
_NAME_KEYS = ("label", "name", "class", "class_name", "category", "object_name", "type", "object")
_BOX_KEYS = (*BOX_KEYS, "bbox_2d", "box_2d")
_CORNER_KEYS = (("x1", "xmin"), ("y1", "ymin"), ("x2", "xmax"), ("y2", "ymax"))
_SUBJECT_KEYS = ("subject_id", "subject", "subj", "source", "from", "head", "object1")
_TARGET_KEYS = ("object_id", "object", "obj", "target", "to", "tail", "object2")
_PREDICATE_KEYS = ("predicate", "relation", "relationship", "rel", "label", "name", "type")

# A bracket in prose, as in "[x1, y1]" or "{see below}", starts no JSON.
_JSON_START = re.compile(r"""[\[{]\s*["'{\[(\]]|\{\s*\w+\s*:""")
_NUMBER = re.compile(r"(?<![\w.])-?\d*\.?\d+(?:e-?\d+)?")
_LETTER = re.compile(r"[^\W\d]")
_SEPARATOR = re.compile(r",|-+>|→| - ")  # between the names of a triplet in one string
_TRIPLET_IN_PROSE = re.compile(r"[(<]((?:[^(),<>\n]+,){2}[^(),<>\n]+)[)>]")
# InternVL and Qwen-VL write <ref>, and Qwen2-VL has tokens of its own. <pred> is All-Seeing V2's.
_TAG = re.compile(r"<\|?(ref|object_ref|pred|box)(?:_start\|)?>([^<]*)<")
_BOX_IN_TAG = re.compile(r"\([^()]*\)\s*,\s*\([^()]*\)|\[[^\[\]]*\]")
_MAX_DEPTH = 20


class AnswerObject(NamedTuple):
    """An object as the answer gives it. `box` has four numbers in the answer's own coordinates."""

    name: str
    box: tuple[float, ...] | None = None
    score: float | None = None
    attributes: tuple[str, ...] = ()


@dataclass
class ParsedAnswer:
    """What one answer says.

    Attributes:
        objects: They include any that only a relation names, which have no box.
        relations: The subject's index, the object's index, the predicate and the score of each.
        faults: What is wrong with the answer.
    """

    objects: list[AnswerObject] = field(default_factory=list)
    relations: list[tuple[int, int, str, float | None]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    _indices: dict[Any, int] = field(default_factory=dict)  # by id, and by name and box

    def add_object(self, entry: dict) -> int | None:
        """Add an object unless it is known already, and return its index if it has a name."""
        key = _text(first_value(entry, ("id", "object_id")))
        name = _text(first_value(entry, _NAME_KEYS)) or key
        if not _LETTER.search(name):
            self.faults.append(Fault("bad object", brief(entry, 120)))
            return None
        box = _box(first_value(entry, _BOX_KEYS) or entry)
        if box is None and not entry.keys().isdisjoint(_BOX_KEYS):
            self.faults.append(Fault("bad box", brief(entry, 120)))
        # Two listed objects without an id or a box are two, even if they have one name.
        identity = (key, name, box) if key or box else len(self.objects)
        index = self._indices.setdefault(identity, len(self.objects))
        if index == len(self.objects):
            listed = entry.get("attributes")
            texts = map(_text, listed if isinstance(listed, list) else [listed])
            attributes = tuple(filter(None, texts))
            self.objects.append(AnswerObject(name, box, _score(entry), attributes))
        if key and self._indices.setdefault(key.casefold(), index) != index:
            self.faults.append(Fault("bad object", f"the id {brief(key)} is used twice"))
        return index

    def add_relation(self, entry: dict, listed: list[int | None]) -> None:
        """Add a relation. `listed` is the index of each object in the answer's own list."""
        predicate = _text(first_value(entry, _PREDICATE_KEYS))
        if predicate.lower() in _PREDICATE_KEYS[:3]:  # It repeats the prompt's template.
            return
        ends = [first_value(entry, keys) for keys in (_SUBJECT_KEYS, _TARGET_KEYS)]
        for i, role in enumerate(("subject", "object")):
            if box := first_value(entry, [f"{role}_{key}" for key in _BOX_KEYS]):
                ends[i] = {"name": entry.get(role), "box": box}
        subject, target = (self._find(end, listed) if predicate else None for end in ends)
        if subject is None or target is None:
            self.faults.append(Fault("bad relation", brief(entry, 120)))
        else:
            self.relations.append((subject, target, predicate, _score(entry)))

    def _find(self, end: Any, listed: list[int | None]) -> int | None:
        """Return the index of an object that is given whole, or by its id, position or name."""
        if isinstance(end, dict):
            if not end.keys().isdisjoint(_BOX_KEYS):
                return self.add_object(end)
            end = first_value(end, ("id", *_NAME_KEYS))
        text = _text(end)
        if text.casefold() in self._indices:
            return self._indices[text.casefold()]
        if not _LETTER.search(text):
            has_ids = any(isinstance(key, str) for key in self._indices)
            return None if has_ids else {str(i): x for i, x in enumerate(listed)}.get(text)
        named = [i for i, x in enumerate(self.objects) if x.name.casefold() == text.casefold()]
        if len(named) == 1:
            return named[0]
        # The relation stays, with an object that has no box. It can then match only by its names.
        if any(x.box for x in self.objects):
            count = f"{len(named)} objects are" if named else "no object is"
            self.faults.append(Fault("unknown object", f"{count} called {brief(text)}"))
        self._indices[text.casefold()] = len(self.objects)
        self.objects.append(AnswerObject(text))
        return len(self.objects) - 1


def parse_answer(text: str) -> ParsedAnswer:
    """Read JSON with any text around it, grounding tags, or triplets as "(man, on, horse)"."""
    answer = ParsedAnswer()
    # The reasoning may hold drafts, so it is not read.
    body = text.rpartition("</think>")[2].partition("<think>")[0].rpartition("<answer>")[2]
    tags = _TAG.findall(body)
    values = [_from_tags(tags)] if tags else list(_json_values(body, answer.faults))
    if values[1:] and all(isinstance(x, list) and [*map(type, x)] == [str] * 3 for x in values):
        values = [values]  # a triplet on each line
    found: dict[str, list] = {}
    for value in values:
        entries: dict[str, list] = {}
        _collect(value, "", entries)
        for role, rows in entries.items():
            is_single = isinstance(value, dict) and _role(_lower_keys(value), "")
            earlier = found.get(role, [])
            # A later graph corrects an earlier one. Single entries add up, and so do lists of
            # different relations, such as one of actions and one of positions.
            is_list = role == "relation" and isinstance(value, list)
            adds_up = is_single or (is_list and not any(row in earlier for row in rows))
            found[role] = earlier + rows if adds_up else rows
    if "relation" not in found and (triplets := _TRIPLET_IN_PROSE.findall(body)):
        _collect([x for x in triplets if not _NUMBER.match(x.strip())], "relation", found)
    listed = list(map(answer.add_object, found.get("object", ())))
    for entry in found.get("relation", ()):
        answer.add_relation(entry, listed)
    if not found and [] not in values:
        answer.faults = [Fault("no scene graph", "no object or relation was found in the answer")]
    return answer


def _json_values(text: str, faults: list[Fault]) -> Iterator[Any]:
    """Yield each JSON value in `text`, repaired if necessary."""
    blocks = re.split("```|</answer>", text)
    for number, block in enumerate(blocks, start=1):
        end = 0
        while start := _JSON_START.search(block, end):
            try:
                value, end = json.JSONDecoder().raw_decode(block, start.start())
            except (ValueError, RecursionError) as error:
                depth, end = 0, start.start()
                for bracket in re.compile(r"[\[{]|([\]}])").finditer(block, end):
                    depth += -1 if bracket[1] else 1
                    end = bracket.end() if bracket[1] else end
                    if not 0 < depth < _MAX_DEPTH:
                        break
                source = block[start.start() : end]
                if depth and number == len(blocks):
                    # An unfinished entry is dropped: "ta" need not be the start of "table".
                    source = re.sub(r",\s*\{[^{}]*$", "", source)
                    faults.append(Fault("cut off", f"it ends with {block.rstrip()[-40:]!r}"))
                else:
                    faults.append(Fault("malformed JSON", str(error)))
                end = len(block) if depth else end
                value = json_repair.loads(source) if depth < _MAX_DEPTH else None
            yield value


def _from_tags(tags: list[tuple[str, str]]) -> dict[str, list]:
    """Return the JSON form of names and predicates that are each followed by their boxes."""
    groups: list[tuple[str, str, list[list[str]]]] = []
    for kind, content in tags:
        if kind != "box":
            groups.append((kind, content, []))
        elif groups:
            groups[-1][2].append(_BOX_IN_TAG.findall(content))
    objects, relations = [], []
    for kind, name, boxes in groups:
        if kind != "pred":
            objects += [{"name": name, "box": box} for listed in boxes for box in listed]
    by_box = {_box(x["box"]): x for x in objects}
    for _, name, boxes in (group for group in groups if group[0] == "pred"):
        subjects, targets = ([by_box.get(_box(x)) for x in side] for side in [*boxes, [], []][:2])
        # A single box on one side is related to each box on the other.
        pairs = zip(cycle(subjects or [None]), cycle(targets or [None]))
        for subject, target in islice(pairs, max(len(subjects), len(targets), 1)):
            relations.append({"subject": subject, "predicate": name, "object": target})
    return {"objects": objects} | ({"relations": relations} if relations else {})


def _lower_keys(entry: dict) -> dict:
    return {str(key).strip().lower().replace(" ", "_"): value for key, value in entry.items()}


def _role(entry: dict, expected: str) -> str:
    """Return "object" or "relation" for an entry that is one, or else ""."""
    if first_value(entry, _SUBJECT_KEYS) is not None and entry.keys() & _PREDICATE_KEYS[:4]:
        return "relation"
    if expected != "relation" and entry.keys() & _BOX_KEYS:
        return "object"
    own_keys = {"id", *_NAME_KEYS, *_SUBJECT_KEYS, *_PREDICATE_KEYS}
    return expected if entry.keys() & own_keys else ""


def _collect(value: Any, role: str, found: dict[str, list], depth: int = 0) -> None:
    """Add the entries in `value` to `found`, by role. `role` is that of the enclosing list."""
    if isinstance(value, str) and role:
        is_object = role == "object"
        value = {"name": value} if is_object else _SEPARATOR.split(value.strip("()<> "))
    if isinstance(value, list) and value and not any(isinstance(x, (list, dict)) for x in value):
        is_listed = role == "relation" and not _SEPARATOR.search(str(value[0]))
        if len(value) == 3 and (is_listed or (depth and not role)):
            value, role = dict(zip(("subject", "predicate", "object"), value)), "relation"
        elif is_listed:
            value = {"subject": value}
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, list):
        for item in value:
            _collect(item, role, found, depth + 1)
    elif isinstance(value, dict):
        entry = _lower_keys(value)
        if own_role := _role(entry, role):
            nested = {key: _lower_keys(x) for key, x in entry.items() if isinstance(x, dict)}
            found.setdefault(own_role, []).append(entry | nested)
            own = first_value(entry, RELATION_KEYS)
            if own_role == "object" and isinstance(own, list):
                owner = {"subject": first_value(entry, ("id", *_NAME_KEYS))}
                rows = [owner | x if isinstance(x, dict) else x for x in own]
                _collect(rows, "relation", found, depth + 1)
        elif role == "object":  # The keys are the objects' ids.
            rows = [
                {"id": k, **(x if isinstance(x, dict) else {"box": x})} for k, x in value.items()
            ]
            _collect(rows, role, found, depth + 1)
        else:
            for key, item in entry.items():
                listed = "object" * (key in OBJECT_LISTS) or "relation" * (key in RELATION_KEYS)
                if listed and isinstance(item, (list, dict)):
                    found.setdefault(listed, [])
                if isinstance(item, dict) or (listed and isinstance(item, list)):
                    _collect(item, listed, found, depth + 1)
                elif isinstance(item, list):
                    _collect([x for x in item if isinstance(x, (list, dict))], "", found, depth + 1)


def _text(value: Any) -> str:
    """Return a name or an id as text, or "" if it is neither."""
    text = str(value) if type(value) in (str, int) else ""
    return " ".join(text.encode(errors="replace").decode().split()).strip("'\"*` ")


def _box(value: Any) -> tuple[float, ...] | None:
    if isinstance(value, dict):
        value = [first_value(value, keys) for keys in _CORNER_KEYS]
    numbers = tuple(map(float, _NUMBER.findall(str(value))))
    return numbers if len(numbers) == 4 and all(abs(x) < 1e9 for x in numbers) else None


def _score(entry: dict) -> float | None:
    text = str(first_value(entry, SCORE_KEYS))
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None
