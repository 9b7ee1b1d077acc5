"""DefaultTrainer for scene graphs."""

import copy
import logging
import re
import traceback
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, EvalHook, HookBase, TrainerBase, create_ddp_model
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint.checkpointer import SceneGraphCheckpointer, last_whole_checkpoint
from ..checkpoint.initialize import start_from
from ..checkpoint.names import model_vocabulary, with_class_counts
from ..checkpoint.weights import load_strictly
from ..data.build import build_test_loader, build_train_loader
from ..data.catalog import load_dataset
from ..evaluation import SceneGraphEvaluator
from ..modeling import SceneGraphRCNN
from ..modeling.precision import in_precision, training_precision
from ..utils.errors import InputError, check_choice
from ..utils.system import uninterrupted
from ..vocabulary import Vocabulary
from .output_dir import last_checkpoint_in, results_folder
from .step import TrainingStep

logger = logging.getLogger(__name__)


class SceneGraphTrainer(DefaultTrainer):
    """Class counts come from the data, weights load strictly, and tests cover each mode."""

    def __init__(self, cfg: CfgNode) -> None:
        # Not DefaultTrainer's, which needs GPUs for several processes and for mixed precision.
        TrainerBase.__init__(self)
        if not logging.getLogger("detectron2").isEnabledFor(logging.INFO):
            setup_logger()
        processes = comm.get_world_size()
        cfg = self.auto_scale_workers(with_class_counts(cfg, model_vocabulary(cfg)), processes)
        if (images := cfg.SOLVER.IMS_PER_BATCH) % processes:
            raise InputError(
                f"SOLVER.IMS_PER_BATCH is {images}, which {processes} processes cannot share evenly"
            )
        precision = training_precision(cfg.SOLVER.AMP.ENABLED, cfg.MODEL.DEVICE)
        if precision == "bfloat16":
            logger.warning("SOLVER.AMP.ENABLED uses bfloat16 here, which is slow on most CPUs.")
        model = self.build_model(cfg)
        optimizer, loader = self.build_optimizer(cfg, model), self.build_train_loader(cfg)
        self._trainer = TrainingStep(_in_parallel(model), loader, optimizer, precision)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = SceneGraphCheckpointer(model, cfg, trainer=weakref.proxy(self))
        self.cfg, self.start_iter, self.max_iter = cfg, 0, cfg.SOLVER.MAX_ITER
        self.register_hooks(self.build_hooks())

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
                last = last_checkpoint_in(Path(cfg.OUTPUT_DIR))
                if last in (None, Path(cfg.MODEL.WEIGHTS)):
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
            output_dir=results_folder(cfg, dataset_name, mode),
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
        if isinstance(model, DistributedDataParallel):
            model = model.module
            # Each process has norm statistics of its own, and the first one's are those saved.
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        vocabulary = model.vocabulary
        results: dict[str, dict] = {}
        for index, name in enumerate(cfg.DATASETS.TEST):
            for mode in cfg.TEST.RELATION_MODES:
                loader = cls.build_test_loader(cfg, name, mode, vocabulary)
                own = evaluators[index] if evaluators else None
                evaluator = own or cls.build_evaluator(cfg, name, mode, vocabulary)
                try:
                    with in_precision(cfg.TEST.PRECISION, cfg.MODEL.DEVICE):
                        result = inference_on_dataset(model, loader, evaluator)
                finally:
                    if isinstance(evaluator, SceneGraphEvaluator):
                        evaluator._drop_shard()
                results.setdefault(name, {}).update(result)
        return next(iter(results.values())) if len(results) == 1 else results

    def after_train(self) -> None:
        if self.iter < self.max_iter:  # the stock hook would test after a last step that failed
            self._hooks: list[HookBase] = [x for x in self._hooks if not isinstance(x, EvalHook)]
        super().after_train()

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from OUTPUT_DIR's last checkpoint, or else start from MODEL.WEIGHTS."""
        if resume and (path := last_whole_checkpoint(self.cfg)):
            self._resume_from(str(path))
        else:
            start_from(self.checkpointer.model, self.cfg.MODEL.WEIGHTS, self.cfg)
            self.checkpointer.note_origin(self.cfg.MODEL.WEIGHTS)

    def _resume_from(self, path: str) -> None:
        self.checkpointer.load(path)
        self.start_iter = self.iter + 1

    def _save_last_step(self) -> None:
        """After Ctrl-C, which can have come anywhere in the step after it."""
        if (step := self._trainer.last_finished) is not None and step + 1 < self.max_iter:
            self.iter, self.scheduler.last_epoch = step, step + 1
            with uninterrupted():
                self.checkpointer.save(f"model_{step:07d}", iteration=step)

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


def _in_parallel(model: SceneGraphRCNN) -> nn.Module:
    on_cpu = model.device.type == "cpu"
    if on_cpu and comm.get_world_size() > 1 and torch.distributed.get_backend() != "gloo":
        raise InputError("to train in several CPU processes, set CUDA_VISIBLE_DEVICES to nothing")
    options = {"device_ids": None} if on_cpu else {}
    return create_ddp_model(model, broadcast_buffers=False, **options)


def build_configured(cfg: CfgNode) -> Any:
    """Detectron2's `build_model`, with a bad setting reported in one line."""
    # Its anchor generator calls this in a way that today's torch warns about.
    warnings.filterwarnings("ignore", message="torch.meshgrid")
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
