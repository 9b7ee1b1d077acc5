"""COCO's results format: one list of all images' detections."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np

from ..errors import InputError, located, skippable
from ..files import plain_suffix, read_json
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .coco import category_names
from .label_map import read_label_map
from .options import Options
from .packed import PackedDataset
from .records import identifier
from .rows import read_typed


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    bbox: tuple[float, float, float, float]
    category_id: int | float | str | None = None
    category_name: str | None = None
    score: float = 1.0


def _categories(options: Options) -> Mapping[str, str]:
    if options.names is None:
        return options.category_names or {}
    content = read_json(options.names) if plain_suffix(options.names) == ".json" else None
    if isinstance(content, dict) and "categories" in content:
        with located(options.names):
            return category_names(content, "categories")
    return {str(i): name for i, name in enumerate(read_label_map(options.names).objects, start=1)}


def _name_of(result: _Result, categories: Mapping[str, str], options: Options) -> str:
    if (key := identifier('"category_id"', result.category_id)) in categories:
        return categories[key]
    source = options.names or "the ground truth"
    cause = f"is not a category of {source}" if categories else "has no name"
    raise InputError(
        f'"category_id" {key} {cause}; give the detector\'s categories as "names" in a dataset '
        "description (see docs/detections.md)"
    )


def read_coco_results(path: Path, options: Options) -> PackedDataset:
    categories = _categories(options)
    images: dict[str, list[tuple[_Result, str]]] = defaultdict(list)
    for index, result in enumerate(read_typed(path, list[_Result])):
        with skippable(f"{path}, entry {index}"):
            name = result.category_name or _name_of(result, categories, options)
            images[identifier('"image_id"', result.image_id)].append((result, name))
    used = sorted({name for results in images.values() for _, name in results})
    vocabulary = Vocabulary(list(dict.fromkeys([*categories.values(), *used])))

    def graphs() -> Iterator[SceneGraph]:
        for image_id, results in images.items():
            boxes = np.array([result.bbox for result, _ in results])
            with skippable(f"{path}, image {image_id!r}"):
                yield SceneGraph(
                    vocabulary=vocabulary,
                    image_id=image_id,
                    boxes=np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1),
                    labels=vocabulary.ids("objects", [name for _, name in results]),
                    scores=np.array([result.score for result, _ in results]),
                )

    return PackedDataset(path, vocabulary, graphs())
