"""Any object detector that `transformers` loads."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from ...graph import SceneGraph
from ...structures import to_scene_graph
from ...utils.errors import InputError
from ...utils.files import digest
from ...utils.hub import NO_REMOTE_CODE, from_hugging_face
from ...vocabulary import Vocabulary
from .base import Detector, DetectorOptions

_THRESHOLD = 0.05
_MAX_DETECTIONS = 100
_NO_CLASS = "N/A"  # what models that were trained on COCO call the gaps in its ids


class HuggingFaceDetector(Detector):
    """A detector by its Hugging Face name or folder, with its own image processor."""

    def __init__(self, name: str, options: DetectorOptions) -> None:
        if options.overrides:
            raise InputError(f"{name} has no Detectron2 config, so --set does not apply")
        self._processor, self._model = _load(name)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._threshold = _THRESHOLD if options.threshold is None else options.threshold
        self._max_detections = options.max_detections or _MAX_DETECTIONS
        self._resizing = {} if options.size is None else {"size": self._sizes(options.size)}
        id2label = self._model.config.id2label
        names = [id2label.get(index, _NO_CLASS) for index in range(max(id2label) + 1)]
        classes = [name for name in dict.fromkeys(names) if name != _NO_CLASS]
        self.vocabulary = Vocabulary(classes)
        class_ids = {name: index for index, name in enumerate(classes)}
        self._class_ids = torch.tensor([class_ids.get(name, -1) for name in names])

    def _sizes(self, short_side: int) -> dict[str, int]:
        """Return the processor's own sizes, scaled so that the smallest is `short_side`."""
        sizes = {key: size for key, size in dict(self._processor.size).items() if size}
        return {key: round(size * short_side / min(sizes.values())) for key, size in sizes.items()}

    def _prepare_upright(self, pixels: np.ndarray, given: SceneGraph | None) -> dict[str, Any]:
        image = Image.fromarray(pixels)
        try:
            tensors = self._processor(image, return_tensors="pt", **self._resizing)
        except (ValueError, RuntimeError) as error:  # such as an image too thin to resize
            raise InputError(f"the model cannot take this image: {error}") from None
        return {"tensors": tensors, "size": pixels.shape[:2]}

    def _predict_upright(self, inputs: list[dict[str, Any]]) -> list[SceneGraph]:
        # One at a time, because padding an image changes its detections.
        return [self._detect(x["tensors"], x["size"]) for x in inputs]

    @torch.no_grad()
    def _detect(self, tensors: Any, size: tuple[int, int]) -> SceneGraph:
        outputs = self._model(**tensors.to(self._model.device))
        (result,) = self._processor.post_process_object_detection(
            outputs, threshold=self._threshold, target_sizes=[size]
        )
        instances = Instances(
            size,
            pred_boxes=Boxes(result["boxes"].cpu()),
            scores=result["scores"].cpu(),
            pred_classes=self._class_ids[result["labels"].cpu()],
        )
        instances.pred_boxes.clip(size)
        instances = instances[instances.pred_classes >= 0]
        best = instances.scores.argsort(descending=True, stable=True)[: self._max_detections]
        return to_scene_graph({"instances": instances[best]}, self.vocabulary)

    def fingerprint(self) -> dict[str, Any]:
        tensors = self._model.state_dict().values()
        model = digest(x.float().cpu().numpy().tobytes() for x in tensors)
        processor = self._processor.to_json_string()
        settings = [self._threshold, self._max_detections, self._resizing, processor]
        return {"model": model, "settings": digest([repr(settings).encode()])}


def _load(name: str) -> tuple[Any, Any]:
    """Return the image processor and the model."""
    instead = "give a folder with its files in place of the name (to predict, as --detector)"
    with from_hugging_face(name, "object detector", instead) as library:
        model, report = library.AutoModelForObjectDetection.from_pretrained(
            name, weights_only=True, output_loading_info=True, **NO_REMOTE_CODE
        )
        processor = library.AutoImageProcessor.from_pretrained(name, **NO_REMOTE_CODE)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a trained detector: its weights lack {missing[0]}")
    return processor, model
