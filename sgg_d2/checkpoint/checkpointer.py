"""Checkpoints that are written whole, describe themselves and are loaded strictly."""

import logging
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..engine.output_dir import TAG, checkpoints_in, last_checkpoint_in, tag_as_last
from ..utils.errors import InputError, located
from ..utils.files import atomic_write
from .reading import METADATA_KEY, VERSION, read_checkpoint, stored_origins, weights_digest
from .timm import is_timm_name
from .weights import load_strictly

logger = logging.getLogger(__name__)


class SceneGraphCheckpointer(DetectionCheckpointer):
    """Saves into `cfg.OUTPUT_DIR`, with the model's vocabulary and config."""

    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self._cfg = cfg
        self._origins: list[str] | None = []

    def note_origin(self, weights: str) -> None:
        """The run starts from these. --resume can then tell them from others."""
        if os.path.exists(weights) and not is_timm_name(weights):
            self._origins = list(dict.fromkeys([*(self._origins or ()), weights_digest(weights)]))

    def save(self, name: str, **kwargs: Any) -> None:
        if not self.save_dir or not self.save_to_disk:
            return
        if not all(x.isfinite().all() for x in self.model.parameters()):
            raise FloatingPointError("the weights are not finite")  # no run could go on from them
        head = self.model.roi_heads.relation_head
        content = {
            "model": self.model.state_dict(),
            METADATA_KEY: {
                "version": VERSION,
                "vocabulary": self.model.vocabulary.to_dict(),
                "config": self._cfg.dump(),
                "predicate_counts": None if head is None else head.predicate_counts,
                "started_from": self._origins,
            },
            **{key: part.state_dict() for key, part in self.checkpointables.items()},
            **kwargs,
        }
        path = Path(self.save_dir) / f"{name}.pth"
        logger.info(f"Saving checkpoint to {path}")
        with atomic_write(path) as file:
            _save(content, file)
        tag_as_last(path)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load every tensor of the model, and the named `checkpointables` (by default, all)."""
        logger.info(f"Loading {path}")
        checkpoint = read_checkpoint(path)
        self._origins = stored_origins(checkpoint)
        with located(path):
            load_strictly(self.model, checkpoint, self._cfg)
            for key in self.checkpointables if checkpointables is None else checkpointables:
                if key not in checkpoint:
                    raise InputError("it has weights but no training state to resume from")
                try:
                    self.checkpointables[key].load_state_dict(checkpoint.pop(key))
                except (KeyError, ValueError) as error:
                    raise InputError(f"its training state does not fit this run: {error}") from None
        return checkpoint


def _save(content: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:  # closing the archive fails too, and hides the cause
        if isinstance(error.__context__, (OSError, KeyboardInterrupt)):
            raise error.__context__ from None
        raise


def last_whole_checkpoint(cfg: CfgNode) -> Path | None:
    """The one that the tag in OUTPUT_DIR names or, if that is gone or cut short, the newest."""
    folder = Path(cfg.OUTPUT_DIR)
    tagged, others = last_checkpoint_in(folder), checkpoints_in(folder)
    if tagged is None:  # a kill came before the first tag; or this is only where weights are kept
        others = [path for path in others if path.resolve() != Path(cfg.MODEL.WEIGHTS).resolve()]
    elif zipfile.is_zipfile(tagged):
        written = (folder / TAG).stat().st_mtime_ns  # a kill can come between a file and its tag
        later = (x for x in others if x.name > tagged.name and x.stat().st_mtime_ns > written)
        return next(filter(zipfile.is_zipfile, later), tagged)
    found = next(filter(zipfile.is_zipfile, others), None)
    if tagged is None:
        return found
    if found is None and tagged.exists():
        return tagged  # reading it says what is wrong
    logger.warning(f"{tagged} is gone or cut short; going on from {found or 'the start'}.")
    return found
