"""From a dataset dict to SceneGraphRCNN's input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import transforms as T
from detectron2.structures import BoxMode, Instances
from detectron2.utils.file_io import PathManager

from ..graph import MODES, SceneGraph
from ..modeling.layout import model_layout
from ..structures import Relations
from ..utils.errors import InputError, check_choice, located
from ..utils.images import check_size, decode_image
from ..vocabulary import KINDS, Vocabulary, not_discarded
from .transforms import View, build_augmentations, mirrored_ids

_NOTHING = SceneGraph.empty()


class SceneGraphMapper:
    """Reads and augments an image, keeping its relations true.

    In training the result has the true "instances" and "relations". In testing it has what
    `mode` gives the model. A dict's "detections", if it has any, become "given_instances" in
    training and in sgdet.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        vocabulary: Vocabulary,
        augmentations: Sequence[T.Augmentation] = (),
        image_format: str | None = "BGR",
        mode: str = "sgdet",
        legacy: bool = False,
        score_thresh: float = 0.05,
        max_detections: int = 100,
    ) -> None:
        """
        Args:
            vocabulary: the model's. Kinds of names that it lacks are left out of the result.
            image_format: "RGB" or "BGR"; None opens no image.
            score_thresh, max_detections: the cut on outside detections.
        """
        check_choice("the mode", mode, MODES)
        if image_format is not None:
            check_choice("INPUT.FORMAT", image_format, ("RGB", "BGR"))
        self.is_train, self.mode, self.legacy = is_train, mode, legacy
        self.vocabulary, self.image_format = vocabulary, image_format
        self.augmentations = T.AugmentationList(list(augmentations))
        self.score_thresh, self.max_detections = score_thresh, max_detections
        self._mirrored = {kind: mirrored_ids(vocabulary, kind) for kind in KINDS}

    @classmethod
    def from_config(
        cls, cfg: CfgNode, is_train: bool = True, *, vocabulary: Vocabulary, mode: str = "sgdet"
    ) -> dict[str, Any]:
        reads_pixels = model_layout(cfg).reads_pixels
        return {
            "is_train": is_train,
            "vocabulary": vocabulary,
            "augmentations": build_augmentations(cfg, vocabulary, is_train, reads_pixels),
            "image_format": cfg.INPUT.FORMAT if reads_pixels else None,
            "mode": mode,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
            "score_thresh": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        annotations = record.get("annotations", [])
        boxes = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in annotations]
        true_boxes = np.array(boxes, dtype=np.float64).reshape(-1, 4)
        labels = np.array([a["category_id"] for a in annotations], dtype=np.int64)
        triplets = np.array(record.get("relations", []), dtype=np.int64).reshape(-1, 3)

        image = self._read_image(record, true_boxes)
        normalized = record.get("normalized", False)
        view = View(image, self.augmentations.augs, self.legacy and not normalized)
        result = {key: record[key] for key in ("image_id", "file_name") if key in record}
        result["height"], result["width"] = image.shape[:2]
        if self.image_format is not None:
            result["image"] = view.tensor()

        if self.is_train:
            result.update(self._truth(view, true_boxes, labels, annotations, triplets))
        if "detections" in record and (self.is_train or self.mode == "sgdet"):
            found = record["detections"] or _NOTHING
            size: dict = {key: record.get(key) for key in ("width", "height")}
            with located(f"the detections of image {found.image_id!r}"):
                found = found.in_units_of(replace(_NOTHING, normalized=normalized, **size))
            result["given_instances"] = self._detections(view, found)
        elif not self.is_train and self.mode != "sgdet":
            result["given_instances"] = given = view.given(true_boxes)
            if self.mode != "sgcls":
                given.pred_classes = torch.from_numpy(labels)
            if self.mode == "forced":
                result["given_pairs"] = torch.from_numpy(self._kept(triplets)[:, :2])
        return result

    def _read_image(self, record: dict[str, Any], boxes: np.ndarray) -> np.ndarray:
        """(H, W, 3). Where pixels are not needed it is a blank that takes no memory."""
        stated = (record["height"], record["width"]) if record.get("width") else None
        if record.get("normalized") and self.image_format is not None:
            raise InputError(f"image {record.get('image_id')!r}: normalised boxes need its size")
        if self.image_format is None:
            if record.get("normalized"):
                stated = (1, 1)
            elif stated is None:  # just large enough that nothing is clipped
                if record.get("detections") is not None:
                    boxes = np.concatenate([boxes, record["detections"].boxes])
                right, bottom = boxes.reshape(-1, 2).max(axis=0, initial=0)
                stated = int(bottom) + 2, int(right) + 2
            return np.broadcast_to(np.uint8(0), (*stated, 3))
        if "file_name" not in record:
            raise InputError(f"image {record.get('image_id')!r} has labels but no picture")
        name = record["file_name"]
        try:
            with PathManager.open(name, "rb") as file:
                image = decode_image(file.read(), name)
        except OSError as error:
            raise InputError(f"{name}: {error.strerror or error}") from None
        if stated is not None:
            check_size(name, (image.shape[1], image.shape[0]), (stated[1], stated[0]))
        return image[:, :, ::-1] if self.image_format == "BGR" else image

    def _ids(self, view: View, kind: str, ids: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._mirrored[kind][ids] if view.flipped else ids)

    def _kept(self, triplets: np.ndarray) -> np.ndarray:
        return triplets[not_discarded(triplets[:, 2], self.vocabulary)] if self.legacy else triplets

    def _truth(
        self,
        view: View,
        boxes: np.ndarray,
        labels: np.ndarray,
        annotations: list[dict],
        triplets: np.ndarray,
    ) -> dict[str, Any]:
        truth = Instances(view.size, gt_boxes=view.move(boxes))
        truth.gt_classes = self._ids(view, "objects", labels)
        if self.vocabulary.attributes:
            lists = [np.array(a.get("attributes", []), dtype=np.int64) for a in annotations]
            padded = torch.full((len(lists), max(map(len, lists), default=0)), -1)
            for row, ids in zip(padded, lists):
                row[: len(ids)] = self._ids(view, "attributes", ids)
            truth.gt_attributes = padded

        keep = truth.gt_boxes.nonempty()
        if self.legacy:  # there a box without width is still a pixel wide, unless a crop made it
            keep |= ~view.given(boxes).original_boxes.nonempty()
        triplets = self._kept(triplets) if self.vocabulary.predicates else triplets[:0]
        if not self.legacy:
            # Samplers learn one predicate a pair, the first or last listed. In a fixed order the
            # others would never be learned.
            triplets = np.random.permutation(triplets)
        ends = torch.from_numpy(triplets[:, :2])
        renumbered = (keep.cumsum(0) - 1)[ends]
        rows = torch.column_stack([renumbered, self._ids(view, "predicates", triplets[:, 2])])
        relations = Relations.from_triplets(rows[keep[ends].all(dim=1)])
        return {"instances": truth[keep], "relations": relations}

    def _detections(self, view: View, graph: SceneGraph) -> Instances:
        """The paper's choice among outside detections: the best that pass, and at least two."""
        scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
        given = view.given(graph.boxes)
        given.pred_classes = self._ids(view, "objects", graph.labels)
        given.scores = torch.from_numpy(scores).float()
        order = np.argsort(-scores, kind="stable")
        order = order[given.pred_boxes.nonempty().numpy()[order]]
        second = scores[order[:2]].min(initial=self.score_thresh)
        threshold = self.score_thresh if second > 0 else second
        while threshold > second:
            threshold /= 2
        return given[torch.from_numpy(order[scores[order] >= threshold][: self.max_detections])]
