"""The names behind a scene graph's numbers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np

from .utils.arrays import packed
from .utils.errors import InputError, UnknownName, brief

# Each list of names, and what one of its entries is called in a message.
KINDS = {"objects": "object class", "predicates": "predicate", "attributes": "attribute"}


@dataclass(frozen=True)
class Vocabulary:
    """Names of object classes, predicates and attributes. Ids count from 0, with no background.

    `codes` gives the dataset's own code for a name, where it has one: Open Images' "/m/01mzpv"
    for "Chair".
    """

    objects: Sequence[str] = ()
    predicates: Sequence[str] = ()
    attributes: Sequence[str] = ()
    codes: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        is_mapping = isinstance(self.codes, Mapping)
        if not is_mapping or not all(isinstance(code, str) for code in self.codes.values()):
            raise InputError(f"codes must map names to text, not {brief(self.codes)}")
        for kind, noun in KINDS.items():
            given = getattr(self, kind)
            if isinstance(given, (str, dict)) or not isinstance(given, Iterable):
                raise InputError(f"{kind} must be a list of names, not {brief(given)}")
            names = tuple(given)
            for name in names:
                if not isinstance(name, str):
                    raise InputError(f"the {noun} {brief(name)} is not text")
            for name, count in Counter(names).items():
                if count > 1:
                    raise InputError(f"the {noun} {name!r} is listed {count} times")
            object.__setattr__(self, kind, tuple(map(str, names)))

    @cached_property
    def _ids(self) -> dict[str, dict[str, int]]:
        return {kind: {name: i for i, name in enumerate(getattr(self, kind))} for kind in KINDS}

    @cached_property
    def name_of_code(self) -> dict[str, str]:
        return {code: name for name, code in self.codes.items()}

    def ids(self, kind: str, names: Sequence[Any]) -> np.ndarray:
        """The ids (int64) of `names` among "objects", "predicates" or "attributes"."""
        known = self._ids[kind]
        try:
            return packed("q", [known[name] for name in names])
        except (KeyError, TypeError):
            name = next(n for n in names if not isinstance(n, str) or n not in known)
        close = get_close_matches(str(name).strip().lower(), known, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise UnknownName(f"unknown {KINDS[kind]} {brief(name)}{hint}")

    def positions_in(self, other: "Vocabulary", kind: str) -> np.ndarray:
        """For each of our names of one kind, its id in `other`, or -1."""
        known = other._ids[kind]
        return np.array([known.get(name, -1) for name in getattr(self, kind)], dtype=np.int64)

    def union(self, other: "Vocabulary") -> "Vocabulary":
        """Our names, with their ids, followed by those that only `other` has."""
        names = {k: list(dict.fromkeys([*getattr(self, k), *getattr(other, k)])) for k in KINDS}
        united = Vocabulary(**names, codes={**other.codes, **self.codes})
        # Graphs skip renumbering at once if their vocabulary is the very same object.
        return other if (united, united.codes) == (other, other.codes) else united

    def to_dict(self) -> dict[str, Any]:
        names = {kind: list(getattr(self, kind)) for kind in KINDS}
        return {**names, "codes": dict(self.codes)} if self.codes else names

    @classmethod
    def from_dict(cls, names: Any) -> "Vocabulary":
        if not isinstance(names, dict):
            raise InputError(f"a vocabulary must hold lists of names, not {brief(names)}")
        return cls(**{key: names[key] for key in (*KINDS, "codes") if key in names})


# GQA generates these two for nearly every pair. The paper's Visual Genome loader discards them.
DISCARDED_PREDICATES = ("to the left of", "to the right of")


def not_discarded(predicates: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """(R,) bool, for (R,) predicate ids."""
    names = vocabulary.predicates
    discarded = [names.index(name) for name in DISCARDED_PREDICATES if name in names]
    return ~np.isin(predicates, discarded) if discarded else np.ones(len(predicates), bool)
