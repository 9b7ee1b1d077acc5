"""The trainer's hooks, which the config's VALIDATION node turns on.

They keep the best weights, calibrate the scores, choose `predict`'s thresholds and write the
summary. All of them run before the final checkpoint is saved.
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..catalog import DatasetDicts, load_dataset
from ..checkpoint.checkpointer import SceneGraphCheckpointer
from ..config.loading import with_values
from ..data.build import build_test_loader
from ..data.checks import lacks_images
from ..data.mapper import SceneGraphMapper
from ..data.split import labels_digest
from ..distributed import synchronize
from ..evaluation import SceneGraphEvaluator
from ..metrics.protocols import PROTOCOLS
from ..modeling import SceneGraphRCNN
from ..modeling.boxes import truth_as_detections
from ..modeling.relation.predictors import OpenPairTransformer
from ..modeling.relation.predictors.open_pair_transformer import OpenSampler
from ..modeling.vocabulary import with_class_counts
from ..saved import read_model
from ..saved.run_files import BEST
from ..utils.errors import InputError, check_choice
from .prepare import needs_relations
from .summary import choose_thresholds, saved_for_predicting, write_summary

logger = logging.getLogger(__name__)

_DEFAULT_VALIDATIONS = 10


class KeepBestWeights(HookBase):
    """Saves the best weights so far as model_best.pth, and loads them after the last step.

    It must run before the hook that saves model_final.pth. The starting weights compete too, so a
    mistyped VALIDATION.METRIC is found before any training.
    """

    def __init__(self, cfg: CfgNode) -> None:
        node = cfg.VALIDATION
        only_test = {
            "DATASETS.TEST": (node.DATASET,),
            "DATASETS.DETECTION_FILES_TEST": (node.DETECTION_FILE,) if node.DETECTION_FILE else (),
            "TEST.RELATION_MODES": (node.MODE or cfg.TEST.RELATION_MODES[0],),
            "TEST.PROTOCOL": node.PROTOCOL or cfg.TEST.PROTOCOL,
        }
        self._cfg = with_values(cfg, only_test)
        truth = load_dataset(node.DATASET)
        if needs_relations(cfg) and not any(len(graph.predicates) for graph in truth):
            raise InputError(f"{truth.path} has no relation to validate on")
        self._labels = labels_digest(truth)
        self._period = cfg.VALIDATION.PERIOD or max(cfg.SOLVER.MAX_ITER // _DEFAULT_VALIDATIONS, 1)
        self._path = Path(cfg.OUTPUT_DIR, BEST)
        self._best: dict[str, Any] | None = None  # only the main process knows it

    def before_train(self) -> None:
        if comm.is_main_process() and self._path.exists():  # a new run has set any old one aside
            self._best = read_model(self._path).checkpoint.get("validation")
        self._validate(steps=self.trainer.start_iter)

    def after_step(self) -> None:
        steps = self.trainer.iter + 1
        is_last = steps == self.trainer.max_iter
        if is_last or steps % self._period == 0:
            self._validate(steps)
        if is_last:
            synchronize()
            saved = read_model(self._path)
            self.trainer.checkpointer.model.load_state_dict(saved.tensors)
            best = saved.checkpoint["validation"]
            logger.info(f"Ending with the weights of step {best['steps']}, which scored best.")

    def _validate(self, steps: int) -> None:
        cfg = self._cfg
        (mode,) = cfg.TEST.RELATION_MODES
        protocol = cfg.TEST.PROTOCOL or None
        train = cfg.DATASETS.TRAIN if "zR@" in cfg.VALIDATION.METRIC else ()
        evaluator = SceneGraphEvaluator(
            cfg.VALIDATION.DATASET, mode=mode, protocol=protocol, train=train
        )
        results = self.trainer.test(cfg, self.trainer.model, evaluator)
        if not comm.is_main_process():
            return
        metrics = results[mode]
        key = cfg.VALIDATION.METRIC or self._first_metric(evaluator.protocol, metrics)
        if key in PROTOCOLS[evaluator.protocol].optional_headline:
            metrics = {key: 0.0} | metrics  # a model that finds no box gives no attribute
        check_choice("VALIDATION.METRIC", key, metrics)
        logger.info(
            f"After {steps} steps, {key} on {cfg.VALIDATION.DATASET} is {metrics[key]:.2f}."
        )
        self.trainer.storage.put_scalar(f"validation/{key}", metrics[key], smoothing_hint=False)
        # A resumed run may have been given another metric, or other labels.
        goal = [Path(cfg.VALIDATION.DATASET).name, mode, evaluator.protocol, key]
        best = self._best or {"goal": []}
        is_comparable = best["goal"][1:] == goal[1:] and best.get("labels") in (None, self._labels)
        # A small set often gives ties, and the weights that were trained longer are then better.
        if not is_comparable or metrics[key] >= best["value"]:
            value = float(metrics[key])
            self._best = {"goal": goal, "labels": self._labels, "value": value, "steps": steps}
            self.trainer.checkpointer.save_weights(self._path, validation=self._best)

    def _first_metric(self, protocol: str, metrics: dict[str, float]) -> str:
        """Return the protocol's first headline metric, or the first that this model has."""
        headline = PROTOCOLS[protocol].headline[0].format(k=50)
        return headline if headline in metrics else next(iter(metrics), headline)


class FinalHook(HookBase):
    """A hook that finishes the model after the last step, or at once if it has nothing to learn."""

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self.run(self.trainer.checkpointer)

    def run(self, checkpointer: SceneGraphCheckpointer) -> None:
        """Finish the checkpointer's model. Every process calls this."""
        with inference_context(checkpointer.model), torch.no_grad():
            self.finish(checkpointer)
        synchronize()

    def finish(self, checkpointer: SceneGraphCheckpointer) -> None:
        """Change the `model` or the `cfg` that the checkpointer is about to save."""
        raise NotImplementedError


class KeepNames(FinalHook):
    """Leaves the model with only VALIDATION.KEPT_PREDICATES and the classes that it detects."""

    def finish(self, checkpointer: SceneGraphCheckpointer) -> None:
        model, cfg = checkpointer.model, checkpointer.cfg
        counts = dict(zip(model.vocabulary.predicates, model.predicate_counts))
        kept = cfg.VALIDATION.KEPT_PREDICATES or model.vocabulary.predicates
        objects = model.vocabulary.objects[: cfg.MODEL.OWL.NUM_CLASSES or None]
        model.set_vocabulary(replace(model.vocabulary, objects=objects, predicates=kept))
        model.roi_heads.relation_head.predicate_counts = [counts.get(name, 0) for name in kept]
        checkpointer.cfg = with_class_counts(cfg, model.vocabulary)


class Calibrate(FinalHook):
    """Fits an OpenPairTransformer's probabilities to the labels of `datasets`, on true boxes."""

    def __init__(self, datasets: list[str]) -> None:
        self._datasets = datasets

    def before_train(self) -> None:
        cfg, vocabulary = self.trainer.cfg, self.trainer.checkpointer.model.vocabulary
        for name in self._datasets:  # to find bad data now, and not after the training
            build_test_loader(cfg, name, vocabulary, "predcls")

    def finish(self, checkpointer: SceneGraphCheckpointer) -> None:
        model, cfg = checkpointer.model, checkpointer.cfg
        head = model.roi_heads.relation_head
        if head is None or not isinstance(head.predictor, OpenPairTransformer):
            logger.info("This model has no calibration to fit.")
            return
        mapper = SceneGraphMapper(cfg, True, vocabulary=model.vocabulary)
        # Leaving out some unrelated pairs, as training does, would make the probabilities too high.
        num_predicates = len(model.vocabulary.predicates)
        sampler = replace(head.sampler, num_predicates=num_predicates, limit=sys.maxsize)
        records = (
            record
            for dataset in map(load_dataset, self._datasets)
            for record in DatasetDicts(
                dataset, list(dataset.positions.values()), None, not lacks_images(cfg, dataset)
            )
        )
        head.predictor.calibrate(_output_and_sample(model, sampler, mapper(x)) for x in records)


def _output_and_sample(
    model: SceneGraphRCNN, sampler: OpenSampler, inputs: dict[str, Any]
) -> tuple[Any, Any]:
    """Run the relation head on the pairs of one image that `sampler` takes."""
    stage = model.relation_stage
    assert stage is not None
    truth = inputs["instances"].to(model.device)
    relations = inputs["relations"].to(model.device)
    objects = truth_as_detections(truth, stage.num_classes)
    sample = sampler(objects, truth, relations, stage.head.proposer)
    return stage.head.predict_samples(model.relation_maps([inputs]), [sample]), sample


class ChooseThresholds(FinalHook):
    """Sets the keys of PREDICT that VALIDATION.THRESHOLDS lists."""

    def finish(self, checkpointer: SceneGraphCheckpointer) -> None:
        if comm.is_main_process():
            with saved_for_predicting(checkpointer) as cfg:
                checkpointer.cfg = with_values(checkpointer.cfg, choose_thresholds(cfg))


class WriteSummary(FinalHook):
    """Writes the precision and recall of `predict` on VALIDATION.DATASET."""

    def finish(self, checkpointer: SceneGraphCheckpointer) -> None:
        if comm.is_main_process():
            with saved_for_predicting(checkpointer) as cfg:
                write_summary(cfg)


def final_hooks(cfg: CfgNode) -> list[FinalHook]:
    """Return the hooks that `cfg.VALIDATION` turns on for the end of a run, in their order."""
    node = cfg.VALIDATION
    calibration_sets = list(node.CALIBRATION_SETS or filter(None, [node.DATASET]))
    lacks_data = (node.THRESHOLDS or node.SUMMARY) and not node.DATASET
    if lacks_data or (node.CALIBRATE and not calibration_sets):
        raise InputError("VALIDATION.CALIBRATE, THRESHOLDS and SUMMARY need a VALIDATION.DATASET")
    hooks = {
        KeepNames(): node.KEPT_PREDICATES or (cfg.MODEL.OWL.NUM_CLASSES and cfg.MODEL.RELATION_ON),
        Calibrate(calibration_sets): node.CALIBRATE,
        ChooseThresholds(): node.THRESHOLDS,
        WriteSummary(): node.SUMMARY,
    }
    return [hook for hook, is_on in hooks.items() if is_on]
