"""Read YOLO's text files: one per image, with a class number and a normalised box on each line."""

from pathlib import Path

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.errors import InputError, brief, located
from ..utils.files import plain_suffix, read_text
from ..utils.yaml_files import read_yaml
from ..vocabulary import Vocabulary
from .label_map import read_label_map
from .options import ReadOptions
from .text.csv import check_normalized, parse_number
from .visual_genome.images import PhotoFolders

_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml")
_COLUMNS = ("the class", "x", "y", "the width", "the height", "the score")


def is_yolo(folder: Path) -> bool:
    """Return whether `folder` holds .txt files that may be YOLO's labels."""
    return bool(_label_files(folder))


def _label_files(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir() if path.suffix.lower() == ".txt")
    return sorted(name for name in names if name not in _CLASS_FILES and not name.startswith("."))


def _read_classes(folder: Path, class_file: Path | None) -> Vocabulary:
    """Read `class_file`, or else the first class list in `folder` or the two folders above it."""
    folders = (folder, *folder.absolute().parents[:2])
    candidates = (parent / name for parent in folders for name in _CLASS_FILES)
    path = class_file or next(filter(Path.is_file, candidates), None)
    if path is None:
        raise InputError(f"{folder}: YOLO's files need a classes.txt, with one class name per line")
    if plain_suffix(path) not in (".yaml", ".yml"):
        return Vocabulary(read_label_map(path).objects)
    content = read_yaml(path)
    names = content.get("names") if isinstance(content, dict) else None
    with located(f'{path}, "names"'):
        if isinstance(names, dict):
            if names.keys() != set(range(len(names))):
                raise InputError("the classes must count from 0 without gaps")
            names = [names[index] for index in range(len(names))]
        return Vocabulary.from_dict({"objects": names})


class YoloFolder(SceneGraphDataset):
    """The boxes in a folder of YOLO's text files.

    An image's id is the name of its file without ".txt". An image without detections often has
    no file, and is then not in the dataset.
    """

    boxes_are_upright = True
    ids_are_file_names = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.vocabulary = _read_classes(path, options.names)
        self._files = np.array(_label_files(path), dtype=str)
        self._photos = PhotoFolders(path, options.image_root) if options.image_root else None

    def __len__(self) -> int:
        return len(self._files)

    def place(self, index: int) -> str:
        return str(self.path / self._files[index])

    def _read_id(self, index: int) -> str:
        return str(self._files[index])[: -len(".txt")]

    def _read(self, index: int) -> SceneGraph:
        file = self.place(index)
        rows = []
        for line, text in enumerate(read_text(Path(file)).splitlines(), start=1):
            if cells := text.split():
                with located(f"{file}, line {line}"):
                    rows.append(self._parse_line(cells))
        values = np.array([[*row, 1.0][:6] for row in rows]).reshape(-1, 6)  # No score means 1.
        centres = values[:, 1:3]
        half_sizes = values[:, 3:5] / 2
        with located(file):
            return SceneGraph(
                vocabulary=self.vocabulary,
                image_id=self._read_id(index),
                image_path=self._photos.find(self._read_id(index))[0] if self._photos else None,
                normalized=True,
                boxes=np.concatenate([centres - half_sizes, centres + half_sizes], axis=1),
                labels=values[:, 0],
                scores=values[:, 5] if any(len(row) == 6 for row in rows) else None,
            )

    def _parse_line(self, cells: list[str]) -> list[float]:
        if len(cells) not in (5, 6):
            raise InputError(
                f"{len(cells)} values are on the line; expected class, x, y, width, height and an "
                "optional score"
            )
        values = list(map(parse_number, _COLUMNS, cells))
        count = len(self.vocabulary.objects)
        if values[0] not in range(count):
            raise InputError(f"the class {brief(cells[0])} is not a number from 0 to {count - 1}")
        check_normalized("values", values[1:])
        return values
