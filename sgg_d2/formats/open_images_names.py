"""Open Images' label codes, such as /m/01mzpv, and the files that give their names."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ..errors import InputError
from ..vocabulary import KINDS, Vocabulary
from .csv_rows import read_rows
from .is_rows import IS

_LISTS = {
    "objects": "*classes-vrd.csv*",
    "predicates": "*relationships-description.csv*",
    "attributes": "*attributes-description.csv*",
}


def _descriptions(folder: Path, pattern: str) -> dict[str, str]:
    names = {}
    for path in sorted(folder.glob(pattern)):
        for line, row in read_rows(path):
            if len(row) < 2:
                raise InputError(f"{path}, line {line}: expected a label and its name")
            if row[0] != "LabelName":  # later releases have a header
                names[row[0]] = row[1]
    return names


def read_vocabulary(folder: Path, used: Mapping[str, Collection[str]]) -> Vocabulary:
    """The labels in the description files of `folder`, then the other `used` ones, sorted.

    A label without a description, and every predicate, has its code for a name.
    """
    general = _descriptions(folder, "*class-descriptions*.csv*")
    names = {}
    codes: dict[str, str] = {}
    for kind in KINDS:
        listed = _descriptions(folder, _LISTS[kind])
        labels = [*listed, *sorted(set(used[kind]) - listed.keys())]
        if kind == "predicates":
            names[kind] = [label for label in labels if label != IS]
            continue
        names[kind] = []
        for label in labels:
            name = listed.get(label) or general.get(label) or label
            name = name if codes.get(name, label) == label else label  # some names occur twice
            names[kind].append(name)
            codes[name] = label
    return Vocabulary(**names, codes=codes)
