"""Checkpoints that are written whole, describe themselves and are loaded strictly."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from ..errors import InputError, located
from ..files import writing
from .checkpoint_file import METADATA_KEY, VERSION, read_checkpoint
from .weights import load_strictly

logger = logging.getLogger(__name__)


class SceneGraphCheckpointer(DetectionCheckpointer):
    """Saves into `cfg.OUTPUT_DIR`, with the model's vocabulary and config."""

    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self._cfg = cfg

    def save(self, name: str, **kwargs: Any) -> None:
        if not self.save_dir or not self.save_to_disk:
            return
        head = self.model.roi_heads.relation_head
        content = {
            "model": self.model.state_dict(),
            METADATA_KEY: {
                "version": VERSION,
                "vocabulary": self.model.vocabulary.to_dict(),
                "config": self._cfg.dump(),
                "predicate_counts": None if head is None else head.predicate_counts,
            },
            **{key: part.state_dict() for key, part in self.checkpointables.items()},
            **kwargs,
        }
        path = Path(self.save_dir) / f"{name}.pth"
        logger.info(f"Saving checkpoint to {path}")
        with writing(path) as file:
            torch.save(content, file)
        with writing(path.with_name("last_checkpoint")) as file:
            file.write(path.name.encode())

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load every tensor of the model, and the named `checkpointables` (by default, all)."""
        logger.info(f"Loading {path}")
        checkpoint = read_checkpoint(path)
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


def last_checkpoint(cfg: CfgNode) -> str | None:
    """The newest checkpoint in OUTPUT_DIR, if it has one."""
    return last_checkpoint_in(Path(cfg.OUTPUT_DIR))


def last_checkpoint_in(folder: Path) -> str | None:
    tag = folder / "last_checkpoint"
    return str(tag.with_name(Path(tag.read_text("utf-8").strip()).name)) if tag.exists() else None
