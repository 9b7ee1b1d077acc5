"""YOLO's text files: one for each image, with a class number and a normalised box on each line."""

from pathlib import Path

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.errors import InputError, brief, located
from ..utils.files import plain_suffix, read_text, read_yaml
from ..vocabulary import Vocabulary
from .label_map import read_label_map
from .options import ReadOptions
from .text.csv import number
from .visual_genome.images import PhotoFolders

_NAMES = ("classes.txt", "obj.names", "data.yaml")
_VALUES = ("the class", "x", "y", "the width", "the height", "the score")


def _label_files(folder: Path) -> list[str]:
    names = (x.name for x in folder.iterdir() if x.suffix.lower() == ".txt")
    return sorted(name for name in names if name != _NAMES[0] and not name.startswith("."))


def is_yolo(folder: Path) -> bool:
    return bool(_label_files(folder))


def _read_classes(folder: Path, given: Path | None) -> Vocabulary:
    near = (x / name for x in (folder, *folder.absolute().parents[:2]) for name in _NAMES)
    if (path := given or next(filter(Path.is_file, near), None)) is None:
        raise InputError(
            f"{folder}: YOLO's files need their class names, one a line in classes.txt"
        )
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
    """An image's id is its file's name. An image without detections often has no file."""

    boxes_are_upright = ids_are_file_names = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.vocabulary = path, _read_classes(path, options.names)
        self._files = np.array(_label_files(path), dtype=str)
        self._photos = options.image_root and PhotoFolders(path, options.image_root)

    def __len__(self) -> int:
        return len(self._files)

    def place(self, index: int) -> str:
        return str(self.path / self._files[index])

    def _read_id(self, index: int) -> str:
        return str(self._files[index])[: -len(".txt")]

    def _read(self, index: int) -> SceneGraph:
        place, rows = self.place(index), []
        for line, text in enumerate(read_text(Path(place)).splitlines(), start=1):
            if cells := text.split():
                with located(f"{place}, line {line}"):
                    rows.append(self._parse(cells))
        values = np.array([[*row, 1.0][:6] for row in rows]).reshape(-1, 6)
        centres, halves = values[:, 1:3], values[:, 3:5] / 2
        with located(place):
            return SceneGraph(
                vocabulary=self.vocabulary,
                image_id=self._read_id(index),
                image_path=self._photos.find(self._read_id(index))[0] if self._photos else None,
                normalized=True,
                boxes=np.concatenate([centres - halves, centres + halves], axis=1),
                labels=values[:, 0],
                scores=values[:, 5] if any(len(row) == 6 for row in rows) else None,
            )

    def _parse(self, cells: list[str]) -> list[float]:
        if len(cells) not in (5, 6):
            raise InputError(
                f"{len(cells)} values; expected class, x, y, width, height and any score"
            )
        values = list(map(number, _VALUES, cells))
        if values[0] not in range(count := len(self.vocabulary.objects)):
            raise InputError(f"the class {brief(cells[0])} is not a number from 0 to {count - 1}")
        if max(values[1:]) > 1.5:
            raise InputError(f"values must be normalised to 0..1, and one is {max(values[1:]):g}")
        return values
