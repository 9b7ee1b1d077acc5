"""Finding what is wrong with a dataset before a run begins, and not hours into it."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from detectron2.config import CfgNode
from detectron2.utils import comm
from tqdm import tqdm

from ..graph.boxes import is_inverted
from ..graph.dataset import SceneGraphDataset
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..modeling.layout import model_layout
from ..utils.arrays import MAX_RELATED_BOXES
from ..utils.errors import InputError, located
from ..utils.images import AS_STORED, check_image_size, decode_image, read_header
from ..utils.system import run_in_threads

logger = logging.getLogger(__name__)

# A run builds the loader of one set several times: for each mode, and for each test.
_decoded_rows: WeakKeyDictionary[SceneGraphDataset, set[int]] = WeakKeyDictionary()


def lacks_images(cfg: CfgNode, dataset: SceneGraphDataset) -> bool:
    """Return whether the model would read images, but will do without since the dataset has none.

    A dataset that has only some of the images that it names is damaged, and is refused.
    """
    if not model_layout(cfg).optional_pixels or any(map(_has_image, dataset)):
        return False
    if named := next((graph.image_path for graph in dataset if graph.image_path), None):
        logger.warning(
            f"No image of {dataset.path} is there (such as {named}), so the model sees only its "
            "names and boxes."
        )
    return True


def _has_image(graph: SceneGraph) -> bool:
    return graph.has_image or "://" in (graph.image_path or "")  # PathManager opens URLs


def checked_graphs(
    cfg: CfgNode,
    dataset: SceneGraphDataset,
    classes: Vocabulary | None,
    has_images: bool,
    relates_true_boxes: bool,
) -> Iterator[SceneGraph]:
    """Yield a dataset's graphs, and raise an InputError at one that the model cannot take.

    Args:
        classes: The model's vocabulary, if it is given the dataset's labels.
        has_images: False if the dataset `lacks_images`.
        relates_true_boxes: The relation head is given the dataset's boxes.
    """
    layout = model_layout(cfg)
    adds_a_pixel = cfg.MODEL.LEGACY_BOX_ARITHMETIC and cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER
    unknown_classes = set(dataset.vocabulary.objects) - set(classes.objects) if classes else set()
    inverted = []
    rotated = []
    with_images = []
    for index, graph in enumerate(dataset):
        place = dataset.place(index)
        if unknown := unknown_classes and unknown_classes.intersection(graph.class_names()):
            raise InputError(
                f"{place}: the model has no object class {min(unknown)!r}; it knows those that its "
                "training sets use or declare"
            )
        if relates_true_boxes and len(graph.boxes) > MAX_RELATED_BOXES:
            raise InputError(
                f"{place}: it has {len(graph.boxes):,} boxes, and a relation head takes at most "
                f"{MAX_RELATED_BOXES:,}"
            )
        if graph.normalized and graph.width is None and adds_a_pixel:
            raise InputError(
                f"{place}: its boxes are normalised, and the overlap filter of "
                "MODEL.LEGACY_BOX_ARITHMETIC needs pixels; add the images, or turn that off"
            )
        if is_inverted(graph.boxes).any():
            inverted.append(place)
        needs_image = graph.image_path or graph.image_loader or not layout.optional_pixels
        if has_images and layout.reads_pixels and needs_image:
            with_images.append(index)
            if _check_image(graph, place) != AS_STORED:
                rotated.append(graph.image_path)
        yield graph
    _check_images_decode(dataset, with_images)
    if rotated:
        logger.warning(
            f"{rotated[0]}: viewers turn this image by its EXIF data ({len(rotated)} are like it). "
            "Boxes are taken to be for the pixels as stored; see docs/formats.md."
        )
    if inverted:
        logger.warning(
            f"{inverted[0]}: a box ends before it starts ({len(inverted)} images have one). "
            "Boxes are x1, y1, x2, y2, and not x, y, width, height."
        )


def _check_image(graph: SceneGraph, place: str) -> int:
    """Raise unless the graph has an image, and boxes that fit it. Return its EXIF orientation."""
    path = graph.image_path
    if not _has_image(graph):
        lack = f"{path} is missing" if path else "there is none"
        raise InputError(f"{place}: the model needs the image, and {lack}")
    if graph.normalized and graph.width is None:
        raise InputError(f"{place}: normalised boxes need a width and a height")
    header = read_header(path) if path and not graph.image_loader else None
    return header[1] if header else AS_STORED


def _check_images_decode(dataset: SceneGraphDataset, rows: Sequence[int]) -> None:
    """Decode the images of some rows, to find a bad one now. Processes share the work."""
    decoded = _decoded_rows.setdefault(dataset, set())
    own_rows = rows[comm.get_rank() :: comm.get_world_size()]
    new_rows = [row for row in own_rows if row not in decoded]
    results = run_in_threads(partial(_decode, dataset[x], dataset.place(x)) for x in new_rows)
    options = {"unit": " images", "delay": 2, "leave": False, "disable": None}
    for _ in tqdm(results, "Checking", len(new_rows), **options):
        pass
    decoded.update(new_rows)


def _decode(graph: SceneGraph, place: str) -> None:
    if graph.has_image:  # a URL is not fetched twice
        with located(place):
            pixels = decode_image(graph.image_bytes(), graph.image_path or "its image")
        if graph.width and graph.height:
            size = pixels.shape[1], pixels.shape[0]
            check_image_size(graph.image_path or place, size, (graph.width, graph.height))
