"""Running with a progress bar on the terminal, and the log in OUTPUT_DIR alone."""

import logging
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils.env import seed_all_rng
from tqdm import tqdm

from .run import prepare, run


class _ProgressBar(HookBase):
    def before_train(self) -> None:
        self._bar = tqdm(total=self.trainer.max_iter, unit=" steps", leave=False, disable=None)

    def after_step(self) -> None:
        self._bar.update()

    def after_train(self) -> None:
        self._bar.close()


def run_quietly(cfg: CfgNode, *, eval_only: bool = False) -> None:
    """What train_net.py does with this config, in one process."""
    cfg = prepare(cfg, eval_only)
    folder = Path(cfg.OUTPUT_DIR)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(cfg.dump(), "utf-8")
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED)

    handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("detectron2", "fvcore", "sgg_d2")]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
    try:
        run(cfg, eval_only=eval_only, hooks=[_ProgressBar()])
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()
