"""Stanford VRD (Lu et al., 2016): annotations_{split}.json, objects.json and predicates.json."""

from pathlib import Path
from typing import Any

import numpy as np

from ..graph import SceneGraph
from ..utils.arrays import indices
from ..utils.errors import InputError, located, skippable
from ..utils.files import read_json
from ..vocabulary import Vocabulary
from .builder import PackedDataset, find_image_folder
from .text.json import box_column, column, listing, mapping


def is_vrd(content: Any) -> bool:
    if not isinstance(content, dict) or not all(isinstance(v, list) for v in content.values()):
        return False
    first = next((triplets[0] for triplets in content.values() if triplets), None)
    return bool(content) and (first is None or (isinstance(first, dict) and "subject" in first))


def read_vrd(path: Path, content: dict, image_root: Path | None) -> PackedDataset:
    here = path.absolute().parent
    lists = [read_json(here / f"{kind}.json") for kind in ("objects", "predicates")]
    with located(f"objects.json or predicates.json in {here}"):
        vocabulary = Vocabulary(*lists)
    split = path.name.split(".")[0].removeprefix("annotations_")
    sizes = _read_sizes(here, split)
    official = f"sg_dataset/sg_{split}_images"
    folders = [here / "images", here / official, here.parent / official]
    folder = image_root or find_image_folder(folders, content)

    graphs = []
    for name, triplets in content.items():
        # The official lists give one photo the extension .jpg in one place and .gif in another.
        size = sizes.get(name) or sizes.get(Path(name).stem) or {}
        with skippable(f"{path}, image {name!r}"):
            graphs.append(
                SceneGraph.from_relations(
                    image_id=name,
                    image_path=str(folder / name),
                    width=size.get("width"),
                    height=size.get("height"),
                    vocabulary=vocabulary,
                    **_parse_triplets(listing("its triplets", triplets), vocabulary),
                )
            )
    return PackedDataset(path, vocabulary, graphs)


def _read_sizes(folder: Path, split: str) -> dict[str, dict]:
    """Sizes by file name and by its stem. The official release has none."""
    for path in (folder / f"{split}_image_metadata.json", folder / "image_info.json"):
        if path.exists():
            content = read_json(path)
            with located(path):
                sizes = {k: mapping(k, v) for k, v in mapping("the file", content).items()}
            return {Path(name).stem: size for name, size in sizes.items()} | sizes
    return {}


def _parse_triplets(triplets: list, vocabulary: Vocabulary) -> dict[str, Any]:
    """The file has no object ids: an object is a distinct class and box, in order of first use."""
    ends = []
    for role in ("subject", "object"):
        noun, records = f"the {role} of triplet", column("triplet", triplets, role)
        boxes = box_column(noun, records, "bbox")[:, [2, 0, 3, 1]]  # from ymin, ymax, xmin, xmax
        categories = column(noun, records, "category")
        labels = indices(f"{role} categories", categories, (None,), len(vocabulary.objects))
        ends.append(list(map(tuple, np.column_stack([boxes, labels]).tolist())))
    predicates = column("triplet", triplets, "predicate")
    if any(isinstance(predicate, str) for predicate in predicates):
        raise InputError('"predicate" must be an index into predicates.json')

    found: dict[tuple, int] = {}
    relations = [
        (found.setdefault(s, len(found)), found.setdefault(o, len(found)), predicate)
        for s, o, predicate in zip(*ends, predicates)
    ]
    objects = np.array(list(found)).reshape(-1, 5)
    return {"boxes": objects[:, :4], "labels": objects[:, 4], "relations": relations}
