"""SceneGraphPredictor: from an image to its scene graph. With an ONNX file, it needs no torch."""

import io
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..graph.renaming import ClassMapper
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..runtime.image_model import ImageInput, ImageLike, ImageModel, given_graph
from ..runtime.onnx import OnnxFile, is_onnx_file
from ..utils.batches import DOES_NOT_FIT, ShrinkingBatches, default_batch_size
from ..utils.errors import InputError, check_names
from ..utils.files import StrPath
from ..utils.system import run_in_threads

if TYPE_CHECKING:
    from detectron2.config import CfgNode

# The options that a single call can override. They are keys of the model's input.
CALL_OPTIONS = ("top_k", "threshold", "box_threshold")


def check_threshold(what: str, value: float | None) -> None:
    """Raise an InputError unless `value` is None, or from 0 to 1."""
    if value is not None and not 0 <= value <= 1:
        raise InputError(f"the {what} is {value}, and must be from 0 to 1")


@dataclass(frozen=True)
class PredictOptions:
    """Changes to what a model predicts. None keeps the value in the config's PREDICT node.

    Attributes:
        detector: Any that `sgg-d2 detect` takes by name, in place of the model's.
        top_k: The most triplets of an image. 0 keeps all that reach the threshold.
        threshold, box_threshold: The lowest scores of a triplet and of a box.
        aliases: A file with one class's names on each line.
        predicates: Your own phrases, in place of the model's predicates.
        classes: Your own classes, which a zero-shot `detector` finds.
    """

    detector: str | None = None
    top_k: int | None = None
    threshold: float | None = None
    box_threshold: float | None = None
    aliases: StrPath | None = None
    predicates: Sequence[str] | None = None
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 0:
            raise InputError(f"top k is {self.top_k}; use 0 to keep every triplet")
        check_threshold("threshold", self.threshold)
        check_threshold("box threshold", self.box_threshold)
        for what, names in (("predicates", self.predicates), ("classes", self.classes)):
            if names is not None:
                check_names(what, names)

    def chosen(self) -> dict[str, Any]:
        """Return the options that are not None."""
        return {key: value for key, value in asdict(self).items() if value is not None}


class SceneGraphPredictor(ImageModel):
    """Returns the boxes, attributes and triplets of an image that reach the model's thresholds.

    `SceneGraphPredictor(cfg, **options)` takes a config or the Path of an ONNX file, and the fields
    of PredictOptions. It returns the subclass that runs such a model.
    """

    def __new__(cls, cfg: "CfgNode | Path", **options: Any) -> "SceneGraphPredictor":
        if isinstance(cfg, Path):
            return object.__new__(OnnxPredictor)
        from .torch_predictor import TorchPredictor

        return object.__new__(TorchPredictor)

    def __init__(self, cfg: "CfgNode | Path", **options: Any) -> None:
        self._options = PredictOptions(**options)

    @classmethod
    def from_pretrained(
        cls,
        model: StrPath = "default",
        overrides: Sequence[Any] = (),
        *,
        device: Any = None,
        **options: Any,
    ) -> "SceneGraphPredictor":
        """Load a saved model.

        Args:
            model: Anything that `read_model` takes, or an .onnx file from `sgg-d2 export`.
            overrides: KEY, VALUE, KEY, VALUE, ... of its config.
            device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
            options: The fields of PredictOptions.
        """
        if is_onnx_file(model):
            if overrides:
                raise InputError(f"{model} has no config to change; give --set to sgg-d2 export")
            return SceneGraphPredictor(Path(model).expanduser(), device=device, **options)
        from .torch_predictor import predicting_config

        overrides = [*overrides, "MODEL.DEVICE", str(device)] if device is not None else overrides
        cfg = predicting_config(model, overrides, options.get("detector"))
        return SceneGraphPredictor(cfg, **options)

    def __call__(
        self,
        image: Any,
        boxes: Any = None,
        labels: Any = None,
        scores: Any = None,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        box_threshold: float | None = None,
        features: bool = False,
    ) -> Any:
        """Return the graph of an image, or a list of graphs for a list of images.

        Args:
            image: A file, its bytes, a PIL image or (H, W, 3) uint8 RGB; or a list of those. Boxes
                refer to its pixels as stored, whatever its EXIF data says. A file's id is its stem,
                or its path if that repeats. In a list, any other image's id is its index.
            boxes, labels: (N, 4) x1, y1, x2, y2 and their names, in place of the detector's. They
                come back unchanged and in order. `boxes` may also be supervision's `Detections` or
                Detectron2's `Instances`; `labels` then names the class ids, unless the
                `Detections` have a "class_name".
            scores: (N,) of those boxes. One that scores under the box threshold, or that repeats a
                better one, gets no attributes and relations.
            top_k, threshold, box_threshold: In place of the predictor's own, for this call.
            features: Give the graph `features`, a vector for each object.
        """
        options = PredictOptions(None, top_k, threshold, box_threshold).chosen()
        is_list = isinstance(image, (list, tuple))
        given = None
        if boxes is None and labels is None and scores is None:
            self.load_detector()
        elif is_list or boxes is None:
            raise InputError("boxes and their labels go together, and with a single image")
        else:
            given = _given_boxes(boxes, labels, scores)
            self.add_classes(given.names.objects)
        sources = list(image) if is_list else [image]
        tasks = (partial(self._read_and_prepare, source, given) for source in sources)
        images = zip(sources, run_in_threads(tasks))
        batches = ShrinkingBatches(self.predict, default_batch_size(self.on_gpu))
        graphs: list[SceneGraph] = []
        while batch := list(islice(images, batches.size)):
            results = batches([x | options | {"features": features} for _, (_, x) in batch])
            for (source, (image_input, _)), graph in zip(batch, results):
                if graph is None:
                    raise InputError(f"image {len(graphs)}: {DOES_NOT_FIT}")
                _keep_image(graph, source, image_input)
                graphs.append(graph if given is None else replace(graph, boxes=given.boxes))
        if not is_list:
            return graphs[0]
        # Tables and files tell images apart by their ids.
        counts = Counter(graph.image_id or str(index) for index, graph in enumerate(graphs))
        for index, graph in enumerate(graphs):
            if not graph.image_path or counts[graph.image_id] > 1:
                graph.image_id = graph.image_path or str(index)
        return graphs

    def _read_and_prepare(
        self, source: ImageLike, given: SceneGraph | None
    ) -> tuple[ImageInput, dict[str, Any]]:
        image = ImageInput.read(source, given)
        return image, self.prepare(image)

    @property
    def classes(self) -> ClassMapper:
        """Maps a detector's names to the model's, and counts the boxes that have no match."""
        raise NotImplementedError

    def add_classes(self, names: Sequence[str]) -> None:
        """Add the classes of given boxes to the vocabulary, before the images that have them."""
        raise NotImplementedError

    def source_paths(self) -> list[Path]:
        """Return the files and folders that it was loaded from, apart from downloads."""
        raise NotImplementedError


class OnnxPredictor(SceneGraphPredictor):
    """Runs a whole model that `sgg-d2 export` wrote as ONNX."""

    def __init__(self, path: Path, device: Any = None, **options: Any) -> None:
        super().__init__(path, **options)
        if fixed := sorted(self._options.chosen().keys() - {*CALL_OPTIONS}):
            raise InputError(
                f"{path} cannot take --{fixed[0]}: an ONNX file has its detector, classes and "
                "predicates built in"
            )
        self._file = OnnxFile(path, device)
        self.vocabulary: Vocabulary = self._file.vocabulary

    @property
    def classes(self) -> ClassMapper:
        return ClassMapper(self.vocabulary)

    def add_classes(self, names: Sequence[str]) -> None:
        raise InputError(f"{self._file.path} has its detector built in, so it takes no other boxes")

    def source_paths(self) -> list[Path]:
        return [self._file.path]

    def fingerprint(self) -> dict[str, Any]:
        return {"model": self._file.digest(), "thresholds": self._options.chosen()}

    def _prepare_upright(self, pixels: np.ndarray, given: SceneGraph | None) -> dict[str, Any]:
        if given is not None:
            self.add_classes(())
        return {"pixels": np.ascontiguousarray(pixels), **self._options.chosen()}

    def _predict_upright(self, inputs: list[dict[str, Any]]) -> list[SceneGraph]:
        if any(x.get("features") for x in inputs):
            raise InputError(f"{self._file.path} gives no features; use the model's bundle")
        return [
            self._file.predict(x["pixels"], {key: x[key] for key in CALL_OPTIONS if key in x})
            for x in inputs
        ]


def _given_boxes(boxes: Any, labels: Any, scores: Any) -> SceneGraph:
    """Make a graph of arrays, of supervision's Detections or of Detectron2's Instances."""
    ids = names = None
    if hasattr(boxes, "xyxy"):
        ids, names = boxes.class_id, boxes.data.get("class_name")
        boxes, scores = boxes.xyxy, boxes.confidence if scores is None else scores
    elif hasattr(boxes, "get_fields"):
        fields = boxes.to("cpu").get_fields()
        ids, scores = fields.get("pred_classes"), fields.get("scores") if scores is None else scores
        boxes = fields["pred_boxes"].tensor.detach()
    if labels is None and names is not None:
        labels = list(map(str, names))
    elif labels is None and not len(boxes):  # as `Detections.empty()`, which has no names
        labels = []
    elif labels is None:
        raise InputError("boxes and their labels go together; for class ids, give the class names")
    elif ids is not None:
        name_of = labels if isinstance(labels, Mapping) else dict(enumerate(labels))
        if unnamed := set(ids.tolist()) - name_of.keys():
            raise InputError(f"the {len(labels)} names have none for the class ids {unnamed}")
        labels = [name_of[index] for index in ids.tolist()]
    return given_graph(boxes, labels, scores)


def _keep_image(graph: SceneGraph, source: ImageLike, image: ImageInput) -> None:
    """Tell a graph where its image is, so that it can be drawn."""
    if isinstance(source, (str, os.PathLike)):
        graph.image_path = os.fspath(source)
    elif isinstance(source, bytes):
        graph.image_loader = partial(bytes, source)
    else:
        graph.image_loader = partial(_as_png, image.pixels.copy(), image.orientation)


def _as_png(pixels: np.ndarray, orientation: int) -> bytes:
    """Encode pixels, as they were given, with their EXIF orientation."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", exif=exif, compress_level=1)
    return content.getvalue()
