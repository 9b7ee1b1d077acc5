"""One run of train_net.py or of the demo: train and test, or only test."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng
from tqdm import tqdm

from ..checkpoint.checkpointer import SceneGraphCheckpointer
from ..checkpoint.initialize import start_from
from ..checkpoint.names import model_vocabulary
from ..utils.errors import InputError
from ..utils.files import (
    atomic_write,
    name_file_if_disk_full,
    refuse_replacing,
    remove_partial_files,
)
from .launch import require_shared
from .log import logging_to
from .output_dir import (
    CONFIG,
    FINAL,
    RESULTS,
    TAG,
    backup_replaced,
    checkpoints_in,
    move_aside,
    results_folder,
    tag_as_last,
    training_alone,
)
from .planning import Plan, learns, plan_run
from .trainer import SceneGraphTrainer

logger = logging.getLogger(__name__)


def run(plan: Plan, *, quiet: bool = False) -> None:
    """In each process. A `quiet` run shows a progress bar, and logs to OUTPUT_DIR alone."""
    cfg, folder = plan.cfg, Path(plan.cfg.OUTPUT_DIR)
    with (
        name_file_if_disk_full(folder),
        logging_to(folder, terminal=not quiet),
        ExitStack() as stack,
    ):
        require_shared(folder)
        if comm.is_main_process() and not plan.eval_only:
            stack.enter_context(training_alone(folder))
        logger.info(f"Running on {cfg.MODEL.DEVICE} in {_processes()}; the log is in {folder}.")
        if not quiet:
            logger.debug(f"Command: {sys.argv}\nEnvironment:\n{collect_env_info()}")
        logger.debug(f"Config:\n{cfg.dump()}")
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank())
        if plan.eval_only:
            model = SceneGraphTrainer.load_model(cfg)
            with _taking_over(plan):
                _test(cfg, model)
        else:
            torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
            _train(plan, [_ProgressBar()] if quiet else [])
        logger.info(f"Done. Its files are in {folder}.")


def run_quietly(cfg: CfgNode, *, eval_only: bool = False) -> None:
    run(plan_run(cfg, eval_only=eval_only), quiet=True)


def _processes() -> str:
    return "1 process" if comm.get_world_size() == 1 else f"{comm.get_world_size()} processes"


def _train(plan: Plan, hooks: Sequence[HookBase]) -> None:
    cfg, vocabulary = plan.cfg, model_vocabulary(plan.cfg)
    for name in cfg.DATASETS.TEST:  # find a bad test set now, and not after the training
        for mode in cfg.TEST.RELATION_MODES:
            SceneGraphTrainer.build_test_loader(cfg, name, mode, vocabulary)
            SceneGraphTrainer.build_evaluator(cfg, name, mode, vocabulary)
    if not learns(cfg):
        logger.info("This model has nothing to learn, so it is saved and tested as it starts.")
        model = SceneGraphTrainer.build_model(cfg, vocabulary)
        start_from(model, cfg.MODEL.WEIGHTS, cfg)
        checkpointer = SceneGraphCheckpointer(model, cfg)
        checkpointer.note_origin(cfg.MODEL.WEIGHTS)
        with _taking_over(plan):
            checkpointer.save("model_final")
            _test(cfg, model)
        return

    trainer = SceneGraphTrainer(cfg)
    trainer.register_hooks(list(hooks))
    if plan.resumes:
        trainer._resume_from(cfg.MODEL.WEIGHTS)
        trainer.checkpointer.note_origin(plan.named)
    else:
        trainer.resume_or_load(resume=False)
    with _taking_over(plan):
        if trainer.start_iter >= trainer.max_iter:
            logger.info("Training has already reached SOLVER.MAX_ITER.")
            if not Path(cfg.OUTPUT_DIR, FINAL).exists():  # a kill came just before it
                trainer.checkpointer.save("model_final", iteration=trainer.iter)
            _test(cfg, trainer.model)
            return
        try:
            trainer.train()
        except KeyboardInterrupt:
            with suppress(FloatingPointError):
                trainer._save_last_step()
            raise
        except FloatingPointError as error:
            raise InputError(
                f"training diverged at iteration {trainer.iter}: {error}; check the labels, lower "
                "SOLVER.BASE_LR, or turn on SOLVER.CLIP_GRADIENTS"
            ) from None


def _test(cfg: CfgNode, model: Any) -> None:
    results = SceneGraphTrainer.test(cfg, model)
    if comm.is_main_process():
        verify_results(cfg, results)


@contextmanager
def _taking_over(plan: Plan) -> Iterator[None]:
    """From here on the run writes results. One that is refused earlier has touched none."""
    comm.synchronize()  # every process has read its weights
    with ExitStack() as stack:
        if comm.is_main_process():
            cfg, folder = plan.cfg, Path(plan.cfg.OUTPUT_DIR)
            # A test leaves the config of the training where it is.
            beside = plan.eval_only and checkpoints_in(folder)
            config = folder / RESULTS / CONFIG if beside else folder / CONFIG
            if not plan.eval_only:
                remove_partial_files(folder, ["model_*.pth", TAG, CONFIG])
            if plan.rewinds or not (plan.eval_only or plan.resumes):
                _clear(plan)
            elif not plan.overwrite:
                files = [config if plan.eval_only else folder / FINAL, *_result_files(cfg)]
                stack.enter_context(backup_replaced(folder, [x for x in files if x.exists()]))
            with atomic_write(config) as file:
                file.write(cfg.dump().encode())
        comm.synchronize()
        yield


def _result_files(cfg: CfgNode) -> Iterator[Path]:
    for name in cfg.DATASETS.TEST:
        for mode in cfg.TEST.RELATION_MODES:
            for file in ("predictions.jsonl", "metrics.json", "submission.csv"):
                yield results_folder(cfg, name, mode) / file


def _clear(plan: Plan) -> None:
    """Or a later --resume could take an earlier run's checkpoint for one of this."""
    folder, weights = Path(plan.cfg.OUTPUT_DIR), Path(plan.cfg.MODEL.WEIGHTS)
    own = next((x for x in checkpoints_in(folder) if x.resolve() == weights.resolve()), None)
    paths = [x for x in checkpoints_in(folder) if not (own and plan.rewinds and x.name <= own.name)]
    paths += [folder / name for name in (RESULTS, CONFIG, TAG) if (folder / name).exists()]
    if paths == [folder / CONFIG] and paths[0].read_bytes() == plan.cfg.dump().encode():
        return  # this run, stopped before its first checkpoint
    if plan.overwrite:
        refuse_replacing(paths, [weights])
    # Its own starting weights stay, since the same command must find them again.
    if keep := move_aside(folder, paths, plan.overwrite, staying=own):
        logger.warning(f"An earlier run's files have moved to {keep}.")
    if own and plan.rewinds:
        tag_as_last(own)


class _ProgressBar(HookBase):
    def before_train(self) -> None:
        self._bar = tqdm(total=self.trainer.max_iter, unit=" steps", leave=False, disable=None)

    def after_step(self) -> None:
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()
