"""Any object detector of the transformers library, by name or from a folder."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from ..errors import InputError
from ..files import digest
from ..graph import SceneGraph
from ..hub import SAFELY, from_hugging_face
from ..vocabulary import Vocabulary
from .base import Detector, DetectorOptions

THRESHOLD, MAX_DETECTIONS = 0.05, 100
_NO_CLASS = "N/A"  # what models that were trained on COCO call the gaps in its ids


class HuggingFaceDetector(Detector):
    def __init__(self, name: str, options: DetectorOptions) -> None:
        if options.overrides:
            raise InputError(f"{name} has no Detectron2 config, so --set does not apply")
        self._processor, self._model = _load(name)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._threshold = THRESHOLD if options.threshold is None else options.threshold
        self._limit = options.max_detections or MAX_DETECTIONS
        self._resizing = {} if options.size is None else {"size": self._size(options.size)}
        labels = dict(sorted(self._model.config.id2label.items()))
        self.vocabulary = Vocabulary([x for x in dict.fromkeys(labels.values()) if x != _NO_CLASS])
        ids = {name: index for index, name in enumerate(self.vocabulary.objects)}
        self._ids = torch.tensor(
            [ids.get(labels.get(i, _NO_CLASS), -1) for i in range(max(labels) + 1)]
        )

    def _size(self, short: int) -> dict[str, int]:
        """The processor's own sizes, scaled so that the smallest is `short`."""
        own = {key: value for key, value in dict(self._processor.size).items() if value}
        return {key: round(value * short / min(own.values())) for key, value in own.items()}

    def _input(self, pixels: np.ndarray, *given: Any) -> dict[str, Any]:
        try:
            tensors = self._processor(
                Image.fromarray(pixels), return_tensors="pt", **self._resizing
            )
        except (ValueError, RuntimeError) as error:  # such as an image too thin to resize
            raise InputError(f"the model cannot take this image: {error}") from None
        return {"tensors": tensors, "size": pixels.shape[:2]}

    @torch.no_grad()
    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        outputs = self._model(**inputs["tensors"].to(self._model.device))
        (result,) = self._processor.post_process_object_detection(
            outputs, threshold=self._threshold, target_sizes=[inputs["size"]]
        )
        found = Instances(inputs["size"], pred_boxes=Boxes(result["boxes"].cpu()))
        found.scores, found.pred_classes = result["scores"].cpu(), self._ids[result["labels"].cpu()]
        found.pred_boxes.clip(inputs["size"])
        found = found[found.pred_classes >= 0]
        best = found.scores.argsort(descending=True, stable=True)[: self._limit]
        return self._detections(found[best], image_id)

    def _identity(self) -> dict[str, Any]:
        tensors = self._model.state_dict().values()
        model = digest(x.float().cpu().numpy().tobytes() for x in tensors)
        settings = [self._threshold, self._limit, self._resizing, self._processor.to_json_string()]
        return {"model": model, "settings": digest([repr(settings).encode()])}


def _load(name: str) -> tuple[Any, Any]:
    instead = "give a folder with its files in place of the name (to predict, as --detector)"
    with from_hugging_face(name, "object detector", instead) as library:
        model, report = library.AutoModelForObjectDetection.from_pretrained(
            name, weights_only=True, output_loading_info=True, **SAFELY
        )
        processor = library.AutoImageProcessor.from_pretrained(name, **SAFELY)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a trained detector: its weights lack {missing[0]}")
    return processor, model
