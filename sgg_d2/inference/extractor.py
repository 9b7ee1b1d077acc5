"""Region and relation features of one image."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..checkpoint.load import pretrained_config
from ..checkpoint.text_encoder import add_classes
from ..checkpoint.timm import is_timm_name
from ..data.transforms import View, build_augmentations
from ..datasets.detections import check_corners, check_scores
from ..engine.trainer import SceneGraphTrainer
from ..evaluation.outputs import FIELDS, to_scene_graph
from ..graph import SceneGraph
from ..modeling.layout import model_layout
from ..modeling.precision import PRECISIONS, in_precision
from ..utils.arrays import floats
from ..utils.errors import InputError, check_choice
from ..utils.files import StrPath
from ..vocabulary import Vocabulary
from .image_model import ImageLike, ImageModel, identity_of

_LACKING = {
    "features": "vectors for objects",
    "attributes": "attribute head",
    "relations": "relation head",
    "relation_features": "vectors for triplets",
    "class_probs": "detector",
}


class FeatureExtractor(ImageModel):
    """Gives an image's boxes, tags, attributes and triplets, with their vectors.

    Attributes:
        fields: what each graph has besides boxes, labels and scores.
        vocabulary: the names of those things.
    """

    def __init__(
        self, cfg: CfgNode, *, fields: Sequence[str] | None = None, precision: str | None = None
    ) -> None:
        """
        Args:
            fields: any of "features", "attributes", "relations", "relation_features" and
                "class_probs". By default, all that the model has, but the last.
            precision: of the arithmetic, if not TEST.PRECISION. The vectors are always float32.
        """
        self.cfg, self._model = cfg, SceneGraphTrainer.load_model(cfg)
        heads, names = self._model.roi_heads, self._model.vocabulary
        assert names is not None
        self.has_detector: bool = heads.has_box_branch
        self._takes_any_names = model_layout(cfg).any_classes
        self._set_up(names, fields=fields, precision=precision)
        if self.has_detector and "attributes" not in self.fields:
            heads.attribute_head = None

    def _set_up(
        self, names: Vocabulary, fields: Sequence[str] | None = None, precision: str | None = None
    ) -> None:
        cfg, self.precision = self.cfg, precision or self.cfg.TEST.PRECISION
        check_choice("the precision", self.precision, PRECISIONS)
        fields = [fields] if isinstance(fields, str) else fields
        for name in fields or ():
            check_choice("a field", name, FIELDS)
        self._last_pixel = cfg.MODEL.LEGACY_BOX_ARITHMETIC
        self._augmentations = build_augmentations(cfg, names, is_train=False, reads_pixels=True)

        offered = self._offered()
        wanted = {*offered} - {"class_probs"} if fields is None else {*fields}
        if lacking := [name for name in FIELDS if name in wanted and name not in offered]:
            cause = f"it has no {_LACKING[lacking[0]]}"
            raise InputError(f"{cfg.MODEL.WEIGHTS}: the model gives no {lacking[0]}: {cause}")
        wanted |= {"relations"} if "relation_features" in wanted else set()
        self.fields = tuple(name for name in FIELDS if name in wanted)
        self.vocabulary = Vocabulary(
            names.objects,
            names.predicates if "relations" in wanted else (),
            names.attributes if "attributes" in wanted else (),
        )

    @classmethod
    def from_pretrained(
        cls, model: StrPath, overrides: Sequence[Any] = (), **options: Any
    ) -> "FeatureExtractor":
        """
        Args:
            model: a bundle, a checkpoint, a run's folder, or the name or folder of a timm ResNet.
            overrides: KEY, VALUE, ...
        """
        if is_timm_name(os.fspath(model)):
            from .resnet import ResNetExtractor  # it is a subclass of this one

            return ResNetExtractor(os.fspath(model), overrides, **options)
        return cls(pretrained_config(model, overrides), **options)

    def _take_on(self, names: Sequence[str]) -> None:
        """A model that `_takes_any_names` embeds those that it lacks."""
        if new := [name for name in dict.fromkeys(names) if name not in self.vocabulary.objects]:
            self.vocabulary = replace(self.vocabulary, objects=add_classes(self._model, new))

    def _offered(self) -> list[str]:
        """Found by a trial on two boxes, since any registered predictor may give vectors."""
        view = View(np.zeros((32, 32, 3), np.uint8), [], legacy=False)
        given = view.given(np.array([[0.0, 0, 20, 20], [8, 8, 30, 30]]))
        given.pred_classes = torch.zeros(2, dtype=torch.int64)
        output = self._infer({"image": view.tensor(), "given_instances": given}, True)
        instances, relations = output["instances"], output.get("relations")
        present = {
            "features": instances.has("features"),
            "attributes": instances.has("pred_attributes"),
            "relations": relations is not None,
            "relation_features": relations is not None and relations.features is not None,
            "class_probs": self.has_detector,
        }
        return [name for name in FIELDS if present[name]]

    def __call__(
        self,
        image: ImageLike,
        boxes: Any = None,
        labels: Sequence[str] | None = None,
        scores: Any = None,
    ) -> SceneGraph:
        """
        Args:
            image: a file, a PIL image, or (H, W, 3) uint8 RGB. Boxes refer to its pixels as
                stored, whatever its EXIF data says.
            boxes: (N, 4) x1, y1, x2, y2, in place of the detector's. Count and order are kept.
            labels, scores: the names and scores of those boxes, in place of the detector's.
        """
        if (boxes is None and labels is not None) or (labels is None and scores is not None):
            raise InputError("labels need their boxes, and scores their labels")
        if self._takes_any_names and labels is not None and not isinstance(labels, str):
            self._take_on(Vocabulary(list(dict.fromkeys(labels))).objects)
        return self._run(image) if boxes is None else self._run(image, boxes, labels, scores)

    def _identity(self) -> dict[str, Any]:
        own = {"precision": self.precision, "fields": list(self.fields)}
        return identity_of(self.cfg, self.cfg.MODEL.WEIGHTS) | own

    def _input(self, pixels: np.ndarray, *given_values: Any) -> dict[str, Any]:
        boxes, labels, scores = (*given_values, None, None, None)[:3]
        shape = pixels.shape
        if labels is None and not self.has_detector:
            raise InputError("this model has no detector, so it needs boxes and their labels")
        ordered = pixels[:, :, ::-1] if self.cfg.INPUT.FORMAT == "BGR" else pixels
        view = View(ordered, self._augmentations, self._last_pixel)
        result = {"image": view.tensor(), "height": shape[0], "width": shape[1]}
        if boxes is not None:
            check_corners(corners := floats("boxes", boxes, (None, 4)))
            result["given_instances"] = given = view.given(corners)
        if labels is not None:
            if len(labels) != len(given):
                raise InputError(f"there are {len(given)} boxes and {len(labels)} labels")
            given.pred_classes = torch.from_numpy(self.vocabulary.ids("objects", list(labels)))
        if scores is not None:
            check_scores(scores := floats("scores", scores, (len(given),), np.float32))
            given.scores = torch.tensor(scores)
        return result

    def _infer(self, inputs: dict[str, Any], with_features: bool) -> dict[str, Any]:
        with torch.no_grad(), in_precision(self.precision, self._model.device):
            return self._model.inference([inputs], with_features=with_features)[0]

    def _graph(self, inputs: dict[str, Any], image_id: str) -> SceneGraph:
        output = self._infer(inputs, "features" in self.fields)
        size = {side: inputs[side] for side in ("width", "height")}
        return to_scene_graph(
            output, self.fields, vocabulary=self.vocabulary, image_id=image_id, **size
        )
