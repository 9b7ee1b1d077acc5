"""Read YAML without running code from it, and without letting a small file become huge."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .errors import InputError, brief, located
from .files import read_text

MAX_DEPTH = 50
MAX_VALUES = 1_000_000  # with each alias counted as all that it stands for


def read_yaml(path: Path) -> Any:
    """Read a YAML file. A failure raises an InputError that names it."""
    text = read_text(path)
    with located(path):
        return parse_yaml(text)


def parse_yaml(text: str) -> Any:
    """Parse YAML, or raise an InputError that gives the line of the fault."""
    try:
        _check_size(text)
        return yaml.load(text, _PlainLoader)
    except yaml.MarkedYAMLError as error:
        is_code = isinstance(error, yaml.constructor.ConstructorError) and "python/" in str(error)
        cause = f"invalid YAML: {error.problem}"
        if is_code:
            cause = "Python tags are refused, because they can run code"
        raise _error_at(error.problem_mark, cause) from None
    except yaml.YAMLError as error:
        raise InputError("invalid YAML: " + " ".join(str(error).split())) from None


def _error_at(mark: Any, cause: str) -> InputError:
    return InputError(f"line {mark.line + 1}: {cause}")


class _PlainLoader(yaml.SafeLoader):
    """Reports a value that cannot be what it looks like, such as the date 2024-13-45."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        if "\0" in node.value:
            raise _error_at(node.start_mark, f"{brief(node.value)} holds a NUL character")
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            cause = f"{brief(node.value)} is not a valid {kind}; if it is text, put it in quotes"
            raise _error_at(node.start_mark, cause) from None


@dataclass
class _Size:
    """How many values a YAML node holds, and how deeply, once its aliases are expanded."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def _check_size(text: str) -> None:
    """Raise an InputError if the YAML is past MAX_DEPTH or MAX_VALUES. Nothing is built."""
    anchored: dict[str, _Size] = {}
    open_nodes = [_Size()]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_Size(event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            finished = open_nodes.pop()
            if finished.anchor:
                anchored[finished.anchor] = finished
            _add_child(open_nodes[-1], finished)
        elif isinstance(event, yaml.AliasEvent):
            if any(node.anchor == event.anchor for node in open_nodes):
                raise _error_at(event.start_mark, "an alias stands for a value that contains it")
            _add_child(open_nodes[-1], anchored.get(event.anchor or "", _Size()))
        elif isinstance(event, yaml.ScalarEvent):
            _add_child(open_nodes[-1], _Size())
        if len(open_nodes) + open_nodes[-1].depth > MAX_DEPTH:
            raise _error_at(event.start_mark, f"it is nested past the limit of {MAX_DEPTH} levels")
        if open_nodes[-1].values > MAX_VALUES:
            cause = f"with its aliases expanded, it is past the limit of {MAX_VALUES:,} values"
            raise _error_at(event.start_mark, cause)


def _add_child(parent: _Size, child: _Size) -> None:
    parent.values += child.values
    parent.depth = max(parent.depth, child.depth + 1)
