"""Read and write the paper's label maps: JSON with indices from 1, or one class name per line."""

from pathlib import Path

from ..utils.errors import InputError, located
from ..utils.files import parse_json, read_text
from ..vocabulary import Vocabulary
from .text.json import as_dict

_JSON_KEYS = {
    "objects": "label_to_idx",
    "predicates": "predicate_to_idx",
    "attributes": "attribute_to_idx",
}


def read_label_map(path: Path) -> Vocabulary:
    """Read a label map. A plain list of names gives object classes only."""
    text = read_text(path)
    with located(path):
        if not text.lstrip().startswith(("{", "[")):
            lines = filter(str.strip, text.splitlines())
            return Vocabulary([line.split("\t")[0].strip() for line in lines])
        content = as_dict("a label map", parse_json(text.encode()))
        if _JSON_KEYS["objects"] not in content:
            raise InputError(f'there is no "{_JSON_KEYS["objects"]}"')
        return Vocabulary.from_dict(
            {kind: _names_in_order(content, key) for kind, key in _JSON_KEYS.items()}
        )


def _names_in_order(content: dict, key: str) -> list[str]:
    index_by_name = as_dict(f'"{key}"', content.get(key) or {})
    # Index 0 is the background, which some files list under a name like "__background__".
    entries = [
        (str(index), name)
        for name, index in index_by_name.items()
        if not (index == 0 and name.startswith("__"))
    ]
    name_by_index = dict(entries)
    try:
        return [name_by_index[str(index)] for index in range(1, len(entries) + 1)]
    except KeyError as error:
        raise InputError(
            f'"{key}" must count from 1 without gaps, but no name has the index {error.args[0]}'
        ) from None


def format_label_map(vocabulary: Vocabulary) -> dict[str, dict[str, int]]:
    """Return the JSON content of a label map for `vocabulary`, with indices from 1."""
    return {
        key: {name: index for index, name in enumerate(getattr(vocabulary, kind), start=1)}
        for kind, key in _JSON_KEYS.items()
    }
