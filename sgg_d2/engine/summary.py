"""Running `predict` on the validation set, to choose its thresholds and to summarize its results.

Both use SceneGraphPredictor on a saved checkpoint, so they see exactly what a user will get.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..analysis.error_sources import freq_overlap_graph
from ..analysis.tables import ResultTable, format_tables
from ..catalog import TrainingStatistics, load_dataset
from ..checkpoint.checkpointer import SceneGraphCheckpointer
from ..config.loading import with_values
from ..data.checks import lacks_images
from ..data.split import overlapping_ids
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..inference.predictor import SceneGraphPredictor
from ..io.warnings import lacks_unrelated_boxes
from ..metrics import evaluate
from ..metrics.matching import pairwise_iou
from ..modeling.backbones.owl import OWL_BACKBONE, TOKENS, build_owl_backbone
from ..modeling.detectors.owl import MATCH_IOU, token_boxes
from ..modeling.layout import model_layout
from ..runtime.image_model import ImageInput
from ..saved import read_model
from ..saved.run_files import FINAL, SUMMARIES
from ..utils.errors import abbreviate
from ..utils.images import upright_boxes, upright_pixels
from ..utils.outputs import atomic_write

_THRESHOLDS = (np.arange(1, 39) / 40).tolist()
_METRICS = ("precision", "recall", "F1")
# Less certain boxes are often parts of related objects, and would push the threshold too high.
_ADDED_BOX_SCORE = 0.25
_FEW_IMAGES = 50
_FEW_LABELS = 10  # of one class or predicate
_EASY_F1 = 0.9
_USABLE_AP = 0.3  # of all boxes
_USABLE_F1 = 0.2  # of all triplets, from pixels
_GOOD_AP = 0.6  # of one class
_GOOD_REACH = 0.8


@dataclass
class Result:
    """The metrics of the protocol "ap" at a threshold, for "triplet" or "attributes"."""

    threshold: float
    metrics: dict[str, float | None]
    kind: str

    @property
    def break_even(self) -> float:
        """The lower of the precision and the recall."""
        return min(self.metrics.get(f"{self.kind}/{name}") or 0 for name in _METRICS[:2])

    def row(self, suffix: str = "") -> list[float | None]:
        """Return precision, recall and F1; with the `suffix` "/NAME", those of one predicate."""
        return [self.metrics.get(f"{self.kind}/{name}{suffix}") for name in _METRICS]


def score(
    truth: Sequence[SceneGraph],
    predictions: Sequence[SceneGraph],
    mode: str,
    threshold: float,
    kind: str = "triplet",
    labelled_subjects: bool = False,
) -> Result:
    """Score the predicted triplets or attributes that reach a threshold, as `evaluate` does."""
    options: dict[str, Any] = {"per_predicate": True, "labelled_subjects": labelled_subjects}
    result = evaluate(truth, predictions, protocol="ap", mode=mode, threshold=threshold, **options)
    return Result(threshold, result["metrics"], kind)


def best_result(results: Iterable[Result]) -> Result:
    """Return the result at which precision and recall meet, which is steadier than F1's peak."""
    results = list(results)
    highest = max(result.break_even for result in results)
    best = [result for result in results if result.break_even == highest]
    return best[len(best) // 2]  # the middle one leaves the most room for error


@contextmanager
def saved_for_predicting(checkpointer: SceneGraphCheckpointer) -> Iterator[CfgNode]:
    """Save the model to a temporary file, and yield the config to predict with it."""
    cfg = checkpointer.cfg
    with TemporaryDirectory() as folder:
        checkpointer.save_weights(Path(folder, FINAL))
        values: dict[str, Any] = {"MODEL.WEIGHTS": str(Path(folder, FINAL))}
        if lacks_images(cfg, load_dataset(cfg.VALIDATION.DATASET)):
            values["MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.APPEARANCE"] = False
        yield with_values(cfg, values)


def _validation_graphs(cfg: CfgNode) -> tuple[list[SceneGraph], bool]:
    """Return the validation graphs, in pixels, and whether the model can find their boxes."""
    graphs = list(map(_in_pixels, load_dataset(cfg.VALIDATION.DATASET).distinct()))
    with_images = [graph for graph in graphs if graph.has_image]
    return with_images or graphs, bool(with_images) and model_layout(cfg).finds_boxes


def _in_pixels(graph: SceneGraph) -> SceneGraph:
    """Give a graph of unknown size one at which no box is clipped."""
    if graph.width is None and (graph.normalized or not graph.has_image):
        corner = graph.boxes.reshape(-1, 2).max(axis=0, initial=0) + 2
        width, height = (1000, 1000) if graph.normalized else corner.astype(int).tolist()
        graph = replace(graph, width=width, height=height)
    return graph.in_pixels() if graph.normalized else graph


def _predict(
    cfg: CfgNode, truth: Sequence[SceneGraph], mode: str, **settings: float
) -> list[SceneGraph]:
    """Return what `predict` gives with these keys of PREDICT, given the true boxes in predcls."""
    values: dict[str, Any] = _predict_keys(settings)
    if not truth[0].has_image:  # so that no backbone is loaded for a blank image
        values |= {"MODEL.DETECTOR.NAME": ""}
    predictor = SceneGraphPredictor(with_values(cfg, values))
    predictions = []
    for graph in truth:
        image: Any = graph.image_bytes() if graph.has_image else _blank_image(graph)
        given = graph.boxes, [graph.names.objects[label] for label in graph.labels]
        found = predictor(image, *given) if mode == "predcls" else predictor(image)
        predictions.append(replace(found, image_id=graph.image_id, image_loader=None))
    return [graph.with_vocabulary(predictor.vocabulary) for graph in predictions]


def _blank_image(graph: SceneGraph) -> np.ndarray:
    return np.zeros((graph.height or 1, graph.width or 1, 3), np.uint8)


def _predict_keys(settings: dict[str, float]) -> dict[str, float]:
    return {f"PREDICT.{name}": value for name, value in settings.items()}


def _box_scorer(cfg: CfgNode, truth: list[SceneGraph]) -> Callable[[float], Result]:
    """Detect all boxes, and return the function from a threshold to their result.

    A box is scored as a triplet from itself to itself, whose predicate is its class.
    """

    def as_triplets(graph: SceneGraph) -> SceneGraph:
        rows = np.arange(len(graph.boxes))
        return SceneGraph.from_relations(
            np.column_stack([rows, rows, graph.labels]),
            vocabulary=Vocabulary(graph.names.objects, graph.names.objects),
            triplet_scores=graph.scores,
            **{x: getattr(graph, x) for x in ("boxes", "labels", "image_id", "width", "height")},
        )

    found = _predict(cfg, truth, "sgdet", BOX_THRESHOLD=0.01, THRESHOLD=1.0)
    return partial(score, list(map(as_triplets, truth)), list(map(as_triplets, found)), "sgdet")


def _attribute_scorer(
    cfg: CfgNode, truth: list[SceneGraph], **settings: float
) -> Callable[[float], Result]:
    """Predict the true boxes' attributes, and return the function from a threshold to a result."""
    found = _predict(cfg, truth, "predcls", **settings)
    is_sparse = not cfg.MODEL.ROI_ATTRIBUTE_HEAD.COMPLETE_LABELS
    return partial(score, truth, found, "predcls", kind="attributes", labelled_subjects=is_sparse)


def choose_thresholds(cfg: CfgNode) -> dict[str, float]:
    """Return the keys in VALIDATION.THRESHOLDS with the values at which precision meets recall.

    A model that has a detector is run from pixels, and any other on the true boxes.
    """
    wanted = cfg.VALIDATION.THRESHOLDS
    truth, detects = _validation_graphs(cfg)
    chosen = {}
    # A list of triplets cannot tell whether an unrelated box is right.
    if "BOX_THRESHOLD" in wanted and detects and not _lists_only_triplets(cfg):
        chosen["BOX_THRESHOLD"] = best_result(map(_box_scorer(cfg, truth), _THRESHOLDS)).threshold
    keys = (
        {"THRESHOLD_GIVEN": "predcls", "THRESHOLD": "sgdet"}
        if detects
        else {"THRESHOLD": "predcls"}
    )
    for key, mode in keys.items() if "THRESHOLD" in wanted and _predicate_counts(truth) else ():
        graphs = _with_unrelated_boxes(cfg, truth) if mode == "predcls" else truth
        found = _predict(cfg, graphs, mode, **chosen, **{key: _THRESHOLDS[0]})
        chosen[key] = best_result(score(graphs, found, mode, x) for x in _THRESHOLDS).threshold
    if "ATTRIBUTE_THRESHOLD" in wanted and _has_attributes(cfg, truth):
        best = best_result(map(_attribute_scorer(cfg, truth, ATTRIBUTE_THRESHOLD=0.0), _THRESHOLDS))
        chosen["ATTRIBUTE_THRESHOLD"] = best.threshold
    return _predict_keys(chosen)


def _lists_only_triplets(cfg: CfgNode) -> bool:
    return lacks_unrelated_boxes(load_dataset(cfg.VALIDATION.DATASET))


def _with_unrelated_boxes(cfg: CfgNode, truth: list[SceneGraph]) -> list[SceneGraph]:
    """Add to a list of triplets the other objects that the model finds, which make it realistic."""
    if not (_lists_only_triplets(cfg) and _validation_graphs(cfg)[1]):
        return truth
    graphs = []
    for graph, found in zip(truth, _predict(cfg, truth, "sgdet", BOX_THRESHOLD=_ADDED_BOX_SCORE)):
        graph = graph.with_vocabulary(found.names)
        is_new = (pairwise_iou(found.boxes, graph.boxes, extra=0) < MATCH_IOU).all(axis=1)
        labels = np.concatenate([graph.labels, found.labels[is_new]])
        boxes = np.concatenate([graph.boxes, found.boxes[is_new]])
        graphs.append(replace(graph, boxes=boxes, labels=labels, scores=None))
    return graphs


def _has_attributes(cfg: CfgNode, truth: list[SceneGraph]) -> bool:
    return cfg.MODEL.ATTRIBUTE_ON and any(len(graph.attributes) for graph in truth)


def write_summary(cfg: CfgNode) -> None:
    """Write summary.txt and summary.json: the results of `predict` on VALIDATION.DATASET."""
    truth, detects = _validation_graphs(cfg)
    has_relations = cfg.MODEL.RELATION_ON and bool(_predicate_counts(truth))
    tables = [_detection_table(cfg, truth)] if detects else []
    modes = {"sgdet": detects and has_relations, "predcls": has_relations}
    tables += [_relation_table(cfg, truth, mode) for mode, is_on in modes.items() if is_on]
    if _has_attributes(cfg, truth):
        result = _attribute_scorer(cfg, truth)(cfg.PREDICT.ATTRIBUTE_THRESHOLD)
        notes = [f"attributes are predicted from a score of {result.threshold:g}"]
        which = "" if cfg.MODEL.ROI_ATTRIBUTE_HEAD.COMPLETE_LABELS else " that have any"
        heading = f"Attributes of the true boxes{which}, in per cent"
        tables.append(ResultTable("attributes", heading, list(_METRICS), [result.row()], notes))
    tables[-1].notes += _general_notes(cfg, truth)
    for name, form in zip(SUMMARIES, ("text", "json")):
        with atomic_write(Path(cfg.OUTPUT_DIR, name)) as file:
            file.write(f"{format_tables(tables, form)}\n".encode())


def _class_counts(graphs: Iterable[SceneGraph]) -> Counter[str]:
    return Counter(graph.names.objects[label] for graph in graphs for label in graph.labels)


def _detection_table(cfg: CfgNode, truth: list[SceneGraph]) -> ResultTable:
    """Return each class's counts, AP, precision and recall, and say what needs more labels."""
    result = _box_scorer(cfg, truth)(cfg.PREDICT.BOX_THRESHOLD)
    trained = _class_counts(x for name in set(cfg.DATASETS.TRAIN) for x in load_dataset(name))
    true = _class_counts(truth)
    ap = {name: result.metrics.get(f"triplet/AP/{name}") for name in sorted(trained | true)}
    rows = [[x, trained[x], true[x], ap[x], *result.row(f"/{x}")[:2]] for x in ap]
    mean_ap = result.metrics["triplet/mAP"] or 0.0
    rows.append(["all", trained.total(), true.total(), mean_ap, *result.row()[:2]])
    notes = [f"boxes are predicted from a score of {result.threshold:g}"]
    if _lists_only_triplets(cfg):
        notes.append("a right box that is in no triplet counts as wrong, so AP is understated")
    elif not true:
        notes.append("WARNING: these images have no box to find; give --val")
    elif (result.metrics["triplet/pooled_AP"] or 0) < _USABLE_AP:
        notes.append("NOT USABLE: the model does not find these objects reliably")
    weak = [x for x in ap if trained[x] < _FEW_LABELS or (true[x] and (ap[x] or 0) < _GOOD_AP)]
    if weak:
        notes.append(f"WARNING: label more examples of {abbreviate(list(map(repr, weak)), 20)}")
    if cfg.MODEL.BACKBONE.NAME == OWL_BACKBONE and (reach := _reach(cfg, truth)) < _GOOD_REACH:
        notes.append(
            f"WARNING: the frozen detector has a box for only {reach:.0%} of these objects, and "
            "more labels cannot change that. They are too small or too unusual for it. Crop the "
            "images, or train a Faster R-CNN with configs/Base-Detector-R18-FPN.yaml"
        )
    columns = ["class", "training boxes", "validation boxes", "AP50", *_METRICS[:2]]
    title = f"Objects on {len(truth):,} validation images, in per cent"
    return ResultTable("objects", title, columns, rows, notes)


def _reach(cfg: CfgNode, truth: list[SceneGraph]) -> float:
    """Return the share of the true boxes that one of OWL-ViT's frozen boxes matches."""
    backbone = build_owl_backbone(cfg).to(cfg.MODEL.DEVICE).eval()
    matched: list[bool] = []
    for graph in truth:
        x = ImageInput.read(graph.image_bytes())
        image = torch.tensor(upright_pixels(x.pixels, x.orientation).copy()).permute(2, 0, 1)
        boxes = upright_boxes(graph.boxes, np.array(x.pixels.shape[1::-1]), x.orientation)
        proposals = token_boxes(backbone([image])[TOKENS][0], image.shape[1:]).cpu().numpy()
        matched += (pairwise_iou(boxes, proposals, extra=0) >= MATCH_IOU).any(axis=1).tolist()
    return float(np.mean(matched or [True]))


def _baseline(cfg: CfgNode, truth: list[SceneGraph], found: list[SceneGraph], mode: str) -> Result:
    """Return the result of Freq+Overlap on the predicted boxes, at its best threshold."""
    names = found[0].names.union(read_model(cfg.MODEL.WEIGHTS).vocabulary)
    for name in cfg.DATASETS.TRAIN:
        names = names.union(load_dataset(name).vocabulary)
    predicates = TrainingStatistics(cfg.DATASETS.TRAIN, names).sparse_prior.best_predicates()
    baseline = [freq_overlap_graph(predicates, graph.with_vocabulary(names)) for graph in found]
    return best_result(score(truth, baseline, mode, x) for x in _THRESHOLDS)


def _predicate_counts(graphs: Iterable[SceneGraph]) -> Counter[str]:
    distinct = ((x.names, set(map(tuple, x.relations.tolist()))) for x in graphs)
    return Counter(names.predicates[row[2]] for names, rows in distinct for row in rows)


def _relation_table(cfg: CfgNode, truth: list[SceneGraph], mode: str) -> ResultTable:
    """Return each predicate's counts, precision, recall and F1, beside those of the baseline."""
    threshold = cfg.PREDICT.THRESHOLD
    if mode == "predcls":
        truth, threshold = (
            _with_unrelated_boxes(cfg, truth),
            cfg.PREDICT.THRESHOLD_GIVEN or threshold,
        )
    found = _predict(cfg, truth, mode)
    model = score(truth, found, mode, threshold)
    baseline = _baseline(cfg, truth, found, mode)
    true, predicted = _predicate_counts(truth), _predicate_counts(found)
    names = sorted(true | predicted, key=lambda name: (-true[name], name))
    rows = [[x, true[x], predicted[x], *model.row(f"/{x}"), *baseline.row(f"/{x}")] for x in names]
    rows.append(["all", true.total(), predicted.total(), *model.row(), *baseline.row()])
    notes = [f"triplets are predicted from a score of {model.threshold:g}"]
    model_f1, baseline_f1 = (result.row()[-1] or 0 for result in (model, baseline))
    if mode == "sgdet" and model_f1 < _USABLE_F1:
        notes.append("NOT USABLE: most triplets that it finds are wrong, or most are missed")
    elif mode == "predcls":
        notes.append(
            "Freq gives each two overlapping boxes the commonest predicate of their classes"
        )
        notes += [f"WARNING: {x}" for x in _relation_warnings(cfg, truth, model_f1, baseline_f1)]
    key, boxes = (
        ("from_photos", "the model's own") if mode == "sgdet" else ("relations", "the true")
    )
    title = f"Relations on {len(truth):,} validation images, with {boxes} boxes, in per cent"
    columns = ["predicate", "ground truth", "predicted", *_METRICS]
    return ResultTable(key, title, [*columns, *(f"Freq {x}" for x in _METRICS)], rows, notes)


def _relation_warnings(
    cfg: CfgNode, truth: list[SceneGraph], model_f1: float, baseline_f1: float
) -> Iterator[str]:
    """Yield each reason why the results on true boxes may not hold for new images."""
    counts = _predicate_counts(truth)
    if rare := [repr(x) for x in truth[0].names.predicates if counts[x] < _FEW_LABELS]:
        yield f"too small: fewer than {_FEW_LABELS} true triplets of {abbreviate(rare)}"
    if _lists_only_triplets(cfg):
        yield "too easy: hardly any true box is unrelated; only the model's detections are added"
    if baseline_f1 >= _EASY_F1:
        yield "too easy: the classes of two overlapping boxes nearly always give the answer away"
    elif baseline_f1 >= model_f1:
        yield "the model does no better than Freq; label more images"


def _general_notes(cfg: CfgNode, truth: list[SceneGraph]) -> Iterator[str]:
    yield "precision is the share of the predictions that are true"
    yield "recall is the share of the ground truth that is predicted"
    yield "weights and thresholds were chosen on these images, so new ones may score lower"
    if any(overlapping_ids(list(dict.fromkeys(cfg.DATASETS.TRAIN)), [cfg.VALIDATION.DATASET])):
        yield "WARNING: the model was trained on these images, so they say nothing of new ones"
    elif len(truth) < _FEW_IMAGES:
        yield f"WARNING: too small: with {len(truth)} images, results can be 10 or more points off"
