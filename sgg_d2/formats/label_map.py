"""The paper's label maps: JSON with 1-based indices, or one class name a line."""

from pathlib import Path

from ..utils.errors import InputError, located
from ..utils.files import parse_json, read_text
from ..vocabulary import Vocabulary
from .text.json import mapping

_KEYS = {
    "objects": "label_to_idx",
    "predicates": "predicate_to_idx",
    "attributes": "attribute_to_idx",
}


def read_label_map(path: Path) -> Vocabulary:
    text = read_text(path)
    with located(path):
        if not text.lstrip().startswith(("{", "[")):
            lines = filter(str.strip, text.splitlines())
            return Vocabulary([line.split("\t")[0].strip() for line in lines])
        content = mapping("a label map", parse_json(text.encode()))
        if _KEYS["objects"] not in content:
            raise InputError(f'there is no "{_KEYS["objects"]}"')
        names = {kind: _in_order(key, content.get(key) or {}) for kind, key in _KEYS.items()}
        return Vocabulary.from_dict(names)


def _in_order(key: str, index_of: dict) -> list[str]:
    # Index 0 is the background, which some files spell out under a name like "__background__".
    items = mapping(f'"{key}"', index_of).items()
    listed = [(name, str(i)) for name, i in items if not (i == 0 and name.startswith("__"))]
    names = {index: name for name, index in listed}
    for index in range(1, len(listed) + 1):
        if str(index) not in names:
            raise InputError(f'"{key}" must count from 1 without gaps, but no name has {index}')
    return [names[str(index)] for index in range(1, len(listed) + 1)]


def format_label_map(vocabulary: Vocabulary) -> dict[str, dict[str, int]]:
    return {
        key: {name: index for index, name in enumerate(getattr(vocabulary, kind), start=1)}
        for kind, key in _KEYS.items()
    }
