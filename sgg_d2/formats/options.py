"""The options that a reader takes besides its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..vocabulary import Vocabulary


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each format uses the options that apply to it.

    Attributes:
        fallback: The vocabulary to use if the file declares none.
        any_names: If there is no `fallback` either, take the names that the file uses.
        image_root: The folder that image file names are relative to. None searches near the file.
        split: The split to open, or None for all images.
        names: A file of class names, for a format that only numbers its classes.
        category_names: The ground truth's COCO category names by id, for a list of COCO results.
        described_by: The dataset descriptions (YAML files) that led here, to detect a cycle.
    """

    fallback: Vocabulary | None = None
    any_names: bool = False
    image_root: Path | None = None
    split: str | None = None
    names: Path | None = None
    category_names: Mapping[str, str] | None = None
    described_by: tuple[Path, ...] = ()
