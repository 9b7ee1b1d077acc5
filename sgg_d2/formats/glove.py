"""Word vectors in GloVe's text format: a word and its numbers on each line."""

from codecs import BOM_UTF8
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..utils.errors import InputError, brief
from ..utils.files import open_binary


def read_word_vectors(path: Path, words: Collection[str], dim: int) -> dict[str, np.ndarray]:
    """(dim,) float32 for each of `words` that the file has. Other lines are not parsed."""
    if path.suffix.lower() == ".zip":
        raise InputError(f"{path}: unzip it, and name the file with {dim} numbers a word")
    wanted = {word.encode(): word for word in words}
    vectors: dict[str, np.ndarray] = {}
    checked = False
    with open_binary(path) as file:
        for number, line in enumerate(file, start=1):
            parts = line.removeprefix(BOM_UTF8).split(maxsplit=1)
            if not parts or (checked and parts[0] not in wanted):
                continue
            values = parts[1].split() if parts[1:] else []
            if not checked and parts[0].isdigit() and len(values) == 1 < dim:
                continue  # word2vec's first line: the count and the length
            if checked and len(values) > dim and not _is_number(values[-dim - 1]):
                continue  # a phrase that starts with the word, as glove.840B has some
            vector, checked = _vector(f"{path}, line {number}", values, dim), True
            if parts[0] in wanted:
                vectors.setdefault(wanted[parts[0]], vector)
    if not checked:
        raise InputError(f"{path}: there is no word vector in it")
    return vectors


def _is_number(text: bytes) -> bool:
    try:
        return abs(float(text)) <= float(np.finfo(np.float32).max)
    except ValueError:
        return False


def _vector(place: str, values: list[bytes], dim: int) -> np.ndarray:
    if len(values) != dim:
        raise InputError(f"{place}: a word has {len(values)} values, and the model needs {dim}")
    for value in values:
        if not _is_number(value):
            raise InputError(f"{place}: {brief(value.decode('latin-1'))} is not a finite number")
    return np.array([float(value) for value in values], dtype=np.float32)
