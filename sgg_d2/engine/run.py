"""One run, from its config to its results: choose the weights, prepare, train, and test."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import CallbackHook
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng
from tqdm import tqdm

from ..checkpoint.checkpointer import SceneGraphCheckpointer, last_whole_checkpoint
from ..checkpoint.initialize import initialize
from ..config.checks import check_config
from ..config.loading import dump_config, get_value, with_values
from ..data.split import TRAIN_SPLITS, with_split
from ..distributed import synchronize
from ..modeling.batching import set_float32_precision
from ..modeling.layout import model_layout
from ..modeling.relation.predictor import predictor_class
from ..modeling.vocabulary import model_vocabulary
from ..saved import find_model, read_model
from ..saved.checkpoint_file import is_timm_name, last_checkpoint_in, tag_as_last
from ..saved.run_files import BEST, CONFIG, FINAL, RESULTS, SUMMARIES, checkpoints_in
from ..utils.errors import InputError
from ..utils.outputs import atomic_write
from .hooks import final_hooks
from .output_dir import OutputDir, link_or_copy, results_folder
from .prepare import merges_names, prepare_data
from .resolve import resolve_config
from .trainer import SceneGraphTrainer, in_mode

logger = logging.getLogger(__name__)

TrainerClass = type[SceneGraphTrainer]


@dataclass
class Run:
    """A run that trains and tests, or only tests. Every process of the run calls it.

    Attributes:
        eval_only, resume, overwrite: The command-line flags of these names.
        names_weights: The command line has set MODEL.WEIGHTS.
        is_explicit: Whether the user has set a key, there or in the config file itself.
        quiet: Show only a progress bar and warnings, and log the rest to OUTPUT_DIR.
    """

    trainer_class: TrainerClass = SceneGraphTrainer
    eval_only: bool = False
    resume: bool = False
    overwrite: bool = False
    names_weights: bool = False
    is_explicit: Callable[[str], bool] = lambda key: False
    quiet: bool = False

    def __call__(self, cfg: CfgNode) -> None:
        """Carry out the run. If it is refused, with an InputError, OUTPUT_DIR is as it was."""
        check_config(cfg, self.eval_only)
        work = self._test_only if self.eval_only else self._train
        try:
            with OutputDir(cfg, trains=not self.eval_only) as folder:
                work(cfg, folder)
        except RuntimeError as error:
            if not _is_dead_worker(error):
                raise
            raise InputError(
                "a data loader's worker has died, usually for lack of memory; lower "
                "DATALOADER.NUM_WORKERS, and add --resume to continue"
            ) from None

    def _test_only(self, cfg: CfgNode, folder: OutputDir) -> None:
        if merges_names(cfg):
            raise InputError(f"to test on merged names, give the run's own {CONFIG}")
        weights, last = cfg.MODEL.WEIGHTS, last_checkpoint_in(folder.path)
        if not weights or is_timm_name(weights):  # ImageNet weights are nothing to test
            # A model without parameters counts its prior again, because the data may have changed.
            has_parameters = model_layout(cfg).reads_pixels or _learns_relations(cfg)
            weights = str(last) if last and has_parameters else ""
        elif self.resume and last and not self.names_weights:
            weights = str(last)
        cfg = with_values(
            cfg if weights else _with_training_splits(cfg), {"MODEL.WEIGHTS": weights}
        )
        cfg = resolve_config(cfg, testing=True, is_explicit=self.is_explicit)
        with self._logged(cfg, folder):
            model = self.trainer_class.load_model(cfg)
            self._check_test_sets(cfg, model.vocabulary)
            self._start(cfg, folder, folder.path / RESULTS / CONFIG)
            self._test(cfg, model)

    def _train(self, cfg: CfgNode, folder: OutputDir) -> None:
        starting_weights = cfg.MODEL.WEIGHTS
        checkpoint = self._checkpoint_to_resume(cfg) if self.resume else None
        self._make_room(folder, checkpoint)
        cfg = _with_training_splits(cfg)
        if checkpoint and _has_trainable_parts(cfg):  # any other model counts its prior again
            cfg = with_values(cfg, {"MODEL.WEIGHTS": str(checkpoint)})
        if cfg.PREPARE.ENABLED:
            cfg = prepare_data(cfg, resuming=bool(checkpoint))
        cfg = resolve_config(cfg, is_explicit=self.is_explicit)

        def start() -> None:
            stored = with_values(cfg, {"MODEL.WEIGHTS": starting_weights})
            self._start(stored, folder, folder.path / CONFIG)
            if checkpoint and comm.is_main_process():
                tag_as_last(checkpoint)

        with self._logged(cfg, folder):
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
            self._check_test_sets(cfg, model_vocabulary(cfg))
            if not _has_trainable_parts(cfg):
                self._save_untrained(cfg, start)
            elif checkpoint and _is_finished(checkpoint, cfg):
                self._test_finished(cfg, checkpoint, start)
            else:
                self._fit(cfg, start, starting_weights, checkpoint)

    def _checkpoint_to_resume(self, cfg: CfgNode) -> Path | None:
        """Return the last checkpoint; or an earlier one of the run, if MODEL.WEIGHTS names that."""
        last = last_whole_checkpoint(Path(cfg.OUTPUT_DIR))
        named = cfg.MODEL.WEIGHTS if self.names_weights else ""
        if not (last and os.path.exists(named)) or is_timm_name(named):
            return last
        named = Path(find_model(named))
        # The same command again names the weights that the run started from, or went back to.
        origins = read_model(last).started_from
        if named.samefile(last) or read_model(named).digest in (origins or ()):
            return last
        if own := [path for path in checkpoints_in(last.parent) if path.samefile(named)]:
            return own[0]
        if origins is None:  # an early release did not record them
            return last
        raise InputError(
            f"{last} belongs to a run that did not start from {named}; to start from that, use "
            "--overwrite in place of --resume"
        )

    def _make_room(self, folder: OutputDir, checkpoint: Path | None) -> None:
        """Move aside the files that this run would otherwise replace or be confused with."""
        if checkpoint:
            in_the_way = [x for x in checkpoints_in(folder.path) if x.name > checkpoint.name]
            if in_the_way and self.names_weights:  # it may be from a later step
                in_the_way += filter(Path.exists, [folder.path / BEST])
        else:
            in_the_way = folder.owned_files()
            if in_the_way and not (self.resume or self.overwrite):
                raise InputError(
                    f"{in_the_way[0]} exists; add --resume, or --overwrite to move it to earlier/, "
                    "or choose another --out"
                )
            folder.check_not_inputs(in_the_way)
        folder.move_to_earlier(in_the_way)

    @contextmanager
    def _logged(self, cfg: CfgNode, folder: OutputDir) -> Iterator[None]:
        """Set up the log, the seed and the precision, as Detectron2's `default_setup` does."""
        with folder.logging(terminal=not self.quiet):
            count = comm.get_world_size()
            processes = "1 process" if count == 1 else f"{count} processes"
            logger.info(f"Running on {cfg.MODEL.DEVICE} in {processes}, into {folder.path}.")
            if not self.quiet:
                logger.debug(f"Command: {sys.argv}\nEnvironment:\n{collect_env_info()}")
            logger.debug(f"Config:\n{cfg.dump()}")
            seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
            if precision := cfg.get("FLOAT32_PRECISION"):  # a key of Detectron2's main branch
                set_float32_precision(precision)
            yield
            logger.info(f"Done. Its files are in {folder.path}.")

    def _check_test_sets(self, cfg: CfgNode, vocabulary: Any) -> None:
        """Find a bad test set now, and not after the training or the other tests."""
        for name in cfg.DATASETS.TEST:
            for mode in cfg.TEST.RELATION_MODES:
                self.trainer_class.build_test_loader(cfg, name, mode, vocabulary)
                self.trainer_class.build_evaluator(in_mode(cfg, mode), name)

    def _start(self, cfg: CfgNode, folder: OutputDir, config_file: Path) -> None:
        """Commit to the run, now that its checks have passed, and write its config."""
        tests = [(x, mode) for x in cfg.DATASETS.TEST for mode in cfg.TEST.RELATION_MODES]
        results = [path for x in tests for path in results_folder(cfg, *x).glob("[!.]*")]
        folder.check_not_inputs(results)
        synchronize()  # no other process has refused the run
        folder.commit()
        others = [] if self.eval_only else [folder.path / name for name in (FINAL, *SUMMARIES)]
        folder.back_up([config_file, *results, *others])
        if comm.is_main_process():
            with atomic_write(config_file) as file:
                file.write(dump_config(cfg, config_file.parent).encode())

    def _save_untrained(self, cfg: CfgNode, start: Callable[[], None]) -> None:
        logger.info("This model has nothing to learn, so it is saved and tested as it starts.")
        hooks = final_hooks(cfg)
        model = self.trainer_class.build_model(cfg)
        initialize(model, cfg)
        checkpointer = SceneGraphCheckpointer(model, cfg)
        checkpointer.record_starting_weights(cfg.MODEL.WEIGHTS)
        start()
        for hook in hooks:
            hook.run(checkpointer)
        checkpointer.save("model_final")
        self._test(cfg, model)

    def _test_finished(self, cfg: CfgNode, checkpoint: Path, start: Callable[[], None]) -> None:
        trained_on = get_value(read_model(checkpoint).checkpoint, "trainer._trainer.order.digest")
        order = getattr(self.trainer_class.build_train_loader(cfg), "batch_sampler", None)
        if trained_on not in (None, getattr(order, "digest", trained_on)):
            raise InputError(
                f"{checkpoint} has finished training, on other data; raise SOLVER.MAX_ITER, or use "
                "--overwrite in place of --resume"
            )
        logger.info("Training has already reached SOLVER.MAX_ITER.")
        model = self.trainer_class.load_model(cfg)
        start()
        final = checkpoint.with_name(FINAL)
        if comm.is_main_process() and not final.exists():  # a kill came just before it
            link_or_copy(checkpoint, final)
            tag_as_last(final)
        self._test(cfg, model)

    def _fit(
        self, cfg: CfgNode, start: Callable[[], None], weights: str, checkpoint: Path | None
    ) -> None:
        trainer = self.trainer_class(cfg)
        if checkpoint:
            trainer.resume_from(str(checkpoint))
            if self.names_weights:
                trainer.checkpointer.record_starting_weights(weights)
        else:
            trainer.resume_or_load(resume=False)
        hidden = None if self.quiet and comm.is_main_process() else True
        steps = {"total": trainer.max_iter, "initial": trainer.start_iter}
        bar = tqdm(**steps, unit=" steps", leave=False, disable=hidden)
        # It comes last, because the other hooks check their settings before the first step.
        hook = CallbackHook(before_train=lambda _: start(), after_step=lambda _: bar.update())
        trainer.register_hooks([hook])
        try:
            with bar:
                trainer.train()
        except FloatingPointError as error:
            raise InputError(
                f"training diverged at iteration {trainer.iter}: {error}; check the labels, lower "
                "SOLVER.BASE_LR, or turn on SOLVER.CLIP_GRADIENTS"
            ) from None
        except (KeyboardInterrupt, RuntimeError) as error:
            if isinstance(error, KeyboardInterrupt) or _is_dead_worker(error):
                with suppress(FloatingPointError):
                    trainer.save_last_step()
            raise

    def _test(self, cfg: CfgNode, model: Any) -> None:
        results = self.trainer_class.test(cfg, model)
        if comm.is_main_process():
            verify_results(cfg, results)


def run_quietly(cfg: CfgNode, *, eval_only: bool = False) -> None:
    """Train and test, or only test, with a progress bar. An earlier run moves to `earlier/`."""
    Run(eval_only=eval_only, overwrite=True, quiet=True)(cfg)


def _with_training_splits(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with only the training split of each file that has splits."""
    names = tuple(with_split(name, TRAIN_SPLITS) for name in cfg.DATASETS.TRAIN)
    return with_values(cfg, {"DATASETS.TRAIN": names})


def _is_finished(checkpoint: Path, cfg: CfgNode) -> bool:
    return read_model(checkpoint).checkpoint.get("iteration", -1) + 1 >= cfg.SOLVER.MAX_ITER


def _learns_relations(cfg: CfgNode) -> bool:
    return cfg.MODEL.RELATION_ON and predictor_class(cfg).build_loss(cfg) is not None


def _has_trainable_parts(cfg: CfgNode) -> bool:
    layout = model_layout(cfg)
    return _learns_relations(cfg) or (layout.backbone and not layout.frozen_detector)


def _is_dead_worker(error: RuntimeError) -> bool:
    return str(error).startswith("DataLoader worker")  # torch has no class for this error
