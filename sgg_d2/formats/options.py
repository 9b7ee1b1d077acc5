"""What a reader may be told besides its file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..vocabulary import Vocabulary


@dataclass(frozen=True)
class ReadOptions:
    """
    Attributes:
        fallback: the vocabulary of a file that has none.
        any_names: without one, such a file takes the names that it uses.
        names: a file that names the classes of a format that only numbers them.
        category_names: the ground truth's COCO categories by id, for a list of COCO results.
        described_by: the YAML files that led here.
    """

    fallback: Vocabulary | None = None
    any_names: bool = False
    image_root: Path | None = None
    split: str | None = None
    names: Path | None = None
    category_names: Mapping[str, str] | None = None
    described_by: tuple[Path, ...] = ()
