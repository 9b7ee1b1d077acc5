"""DefaultTrainer for scene graphs."""

import copy
import logging
import re
import traceback
import weakref
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..data.build import build_test_loader, build_train_loader
from ..data.catalog import load_dataset
from ..errors import InputError, check_choice
from ..evaluation import SceneGraphEvaluator
from ..modeling import SceneGraphRCNN
from ..vocabulary import Vocabulary
from .checkpointer import SceneGraphCheckpointer, last_checkpoint
from .names import model_vocabulary, with_class_counts
from .starting import start_from
from .weights import load_strictly

logger = logging.getLogger(__name__)


class SceneGraphTrainer(DefaultTrainer):
    """Class counts come from the data, weights load strictly, and tests cover each mode."""

    def __init__(self, cfg: CfgNode) -> None:
        if cfg.SOLVER.AMP.ENABLED and not cfg.MODEL.DEVICE.startswith("cuda"):
            raise InputError("SOLVER.AMP.ENABLED needs a GPU; set it to False")
        super().__init__(with_class_counts(cfg, model_vocabulary(cfg)))

    @classmethod
    def build_model(cls, cfg: CfgNode, vocabulary: Vocabulary | None = None) -> SceneGraphRCNN:
        """A fresh model, sized for `vocabulary`: by default, that of the training sets."""
        check_choice("MODEL.META_ARCHITECTURE", cfg.MODEL.META_ARCHITECTURE, _architectures())
        vocabulary = vocabulary or model_vocabulary(cfg)
        model = build_configured(with_class_counts(cfg, vocabulary))
        model.vocabulary = vocabulary
        return model

    @classmethod
    def load_model(cls, cfg: CfgNode) -> SceneGraphRCNN:
        """The model with every tensor from MODEL.WEIGHTS, in eval mode. Freq needs no file."""
        model = cls.build_model(cfg, model_vocabulary(cfg, testing=True))
        if cfg.MODEL.WEIGHTS:
            try:
                SceneGraphCheckpointer(model, cfg).load(cfg.MODEL.WEIGHTS)
            except InputError as error:
                if (last := last_checkpoint(cfg)) in (None, cfg.MODEL.WEIGHTS):
                    raise
                raise InputError(f"{error}; to test {last}, set MODEL.WEIGHTS to it") from None
        elif next(model.parameters(), None) is not None:
            raise InputError("there are no weights to test: train first, or set MODEL.WEIGHTS")
        else:
            load_strictly(model, {"model": {}}, cfg)
        return model.eval()

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        solver = cfg.SOLVER
        check_choice("SOLVER.OPTIMIZER", solver.OPTIMIZER, ("SGD", "AdamW"))
        # Detectron2 knows only parameters that are called "bias", and not a GRU's or an LSTM's.
        recurrent = {re.sub(r".*\.", "", k) for k, _ in model.named_parameters() if ".bias_" in k}
        of_biases = {"lr": solver.BASE_LR * solver.BIAS_LR_FACTOR}
        if solver.WEIGHT_DECAY_BIAS is not None:
            of_biases["weight_decay"] = solver.WEIGHT_DECAY_BIAS
        groups = get_default_optimizer_params(
            model,
            base_lr=solver.BASE_LR,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            overrides=dict.fromkeys(["bias", *recurrent], of_biases),
        )
        own = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
        optimizer = maybe_add_gradient_clipping(cfg, getattr(torch.optim, solver.OPTIMIZER))
        return optimizer(
            groups,
            lr=solver.BASE_LR,
            weight_decay=solver.WEIGHT_DECAY,
            **(own if solver.OPTIMIZER == "SGD" else {"fused": True}),
        )

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_train_loader(cfg, model_vocabulary(cfg))

    @classmethod
    def build_test_loader(
        cls,
        cfg: CfgNode,
        dataset_name: str,
        mode: str | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> Any:
        """`mode` defaults to the first of TEST.RELATION_MODES, and `vocabulary` to the model's."""
        vocabulary = vocabulary or model_vocabulary(cfg, testing=True)
        return build_test_loader(cfg, dataset_name, vocabulary, mode or cfg.TEST.RELATION_MODES[0])

    @classmethod
    def build_evaluator(
        cls,
        cfg: CfgNode,
        dataset_name: str,
        mode: str | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> DatasetEvaluator:
        mode, relations = mode or cfg.TEST.RELATION_MODES[0], cfg.MODEL.RELATION_ON
        limit = 0 if mode == "forced" else cfg.TEST.TRIPLETS_PER_IMAGE
        return SceneGraphEvaluator(
            dataset_name,
            mode=mode,
            protocol=cfg.TEST.PROTOCOL or None,
            train=_training_sets(cfg) if cfg.TEST.PROTOCOL == "tang" else (),
            vocabulary=vocabulary or model_vocabulary(cfg, testing=True),
            output_dir=Path(cfg.OUTPUT_DIR, "inference", _folder_name(cfg, dataset_name), mode),
            ranking=cfg.MODEL.ROI_RELATION_HEAD.RANKING if relations else None,
            triplets_per_image=limit if relations else None,
            logit_adjustment=cfg.TEST.LOGIT_ADJUSTMENT or None,
        )

    @classmethod
    def test(cls, cfg: CfgNode, model: Any, evaluators: Any = None) -> dict[str, Any]:
        """`{mode: {key: per cent}}`; with several test sets, that for each of them by name.

        `evaluators`, one for each test set, replace ours. They see every mode in turn.
        """
        if isinstance(evaluators, DatasetEvaluator):
            evaluators = [evaluators]
        vocabulary = getattr(model, "module", model).vocabulary
        results: dict[str, dict] = {}
        for index, name in enumerate(cfg.DATASETS.TEST):
            for mode in cfg.TEST.RELATION_MODES:
                loader = cls.build_test_loader(cfg, name, mode, vocabulary)
                own = evaluators[index] if evaluators else None
                evaluator = own or cls.build_evaluator(cfg, name, mode, vocabulary)
                result = inference_on_dataset(model, loader, evaluator)
                results.setdefault(name, {}).update(result)
        return next(iter(results.values())) if len(results) == 1 else results

    def build_hooks(self) -> list[HookBase]:
        # The constructor has just made a stock checkpointer, and the hooks are the first to use it.
        self.checkpointer = SceneGraphCheckpointer(
            self.model, self.cfg, trainer=weakref.proxy(self)
        )
        return super().build_hooks()

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from OUTPUT_DIR's last checkpoint, or else start from MODEL.WEIGHTS."""
        if resume and (path := last_checkpoint(self.cfg)):
            self.checkpointer.load(path)
            self.start_iter = self.iter + 1
        else:
            start_from(self.checkpointer.model, self.cfg.MODEL.WEIGHTS, self.cfg)

    # Detectron2 0.6 forgets the optimizer on resuming. Later versions use this same key.
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["_trainer"]["optimizer"]["param_groups"][0]
        if ("betas" in saved) != ("betas" in self.optimizer.param_groups[0]):
            raise InputError("it was trained with another SOLVER.OPTIMIZER")
        state_dict = copy.deepcopy(state_dict)  # or the optimizer would keep the file mapped
        base_rates = self.scheduler.base_lrs
        super().load_state_dict(state_dict)
        self._trainer.load_state_dict(state_dict["_trainer"])
        # The position in the schedule is the checkpoint's, but its shape and height the config's.
        self.scheduler.base_lrs = base_rates
        for group, base, rate in zip(self.optimizer.param_groups, base_rates, self._rates()):
            group.update(initial_lr=base, lr=rate)

    def _rates(self) -> list[float]:
        finished = self.scheduler.last_epoch >= self.max_iter
        return self.scheduler.base_lrs if finished else self.scheduler.get_lr()


def build_configured(cfg: CfgNode) -> Any:
    """Detectron2's `build_model`, with a bad setting reported in one line."""
    try:
        return build_model(cfg)
    except (AssertionError, KeyError) as error:  # how stock parts report a bad setting
        where = traceback.extract_tb(error.__traceback__)[-1]
        if "detectron2" not in Path(where.filename).parts:
            raise
        cause = f"{where.name}: {where.line} ({error!r})"
        raise InputError(f"Detectron2 cannot build the model as configured: {cause}") from None


def _training_sets(cfg: CfgNode) -> list[str]:
    """For zero-shot recall. A checkpoint can be tested without them."""
    try:
        return [name for name in cfg.DATASETS.TRAIN if load_dataset(name) is not None]
    except InputError as error:
        logger.warning(f"There is no zero-shot recall without the training set: {error}")
        return []


def _architectures() -> list[str]:
    return [name for name, entry in META_ARCH_REGISTRY if issubclass(entry, SceneGraphRCNN)]


def _folder_name(cfg: CfgNode, dataset_name: str) -> str:
    """A registered name as it is. For a path its stem, or all of it if two stems are equal."""

    def short(name: str) -> str:
        return name if name in DatasetCatalog else Path(name).name.split(".")[0]

    others = [short(name) for name in cfg.DATASETS.TEST if name != dataset_name]
    name = dataset_name if short(dataset_name) in others else short(dataset_name)
    return re.sub(r"[^\w.-]+", "_", name).strip("._") or "dataset"
