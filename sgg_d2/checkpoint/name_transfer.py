"""Keeping what weights have learned about the names that a new vocabulary shares with theirs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor

from ..vocabulary import Vocabulary
from .names import with_class_counts


@dataclass
class _Axis:
    """An axis has `step` entries for each name, and then any others, such as background's."""

    number: int
    kind: str
    step: int


class NameTransfer:
    """Finds the axes that run over names by building the model with one name more.

    So it needs no list of layers, and serves any registered part.
    """

    def __init__(
        self, cfg: CfgNode, theirs: Vocabulary, ours: Vocabulary, kinds: Collection[str]
    ) -> None:
        self._theirs, self._ours = theirs, ours
        self.axes: dict[str, list[_Axis]] = {}
        shapes = _shapes(cfg, ours) if kinds else {}
        for kind in kinds:
            more = list(map(str, range(len(getattr(ours, kind)) + 1)))
            longer = Vocabulary.from_dict({**ours.to_dict(), kind: more})
            for key, shape in _shapes(cfg, longer).items():
                for number, (before, after) in enumerate(zip(shapes.get(key, shape), shape)):
                    if after != before:
                        self.axes.setdefault(key, []).append(_Axis(number, kind, after - before))

    @torch.no_grad()
    def copy(self, key: str, source: Tensor, target: Tensor) -> bool:
        """Copy the shared names' entries. False if the two differ in more than their names."""
        if source.ndim != target.ndim:
            return False
        read, write = ([torch.arange(side) for side in x.shape] for x in (source, target))
        for axis in self.axes[key]:
            found = torch.from_numpy(self._ours.positions_in(self._theirs, axis.kind))
            shared, counts = (
                torch.nonzero(found >= 0)[:, 0],
                (len(getattr(self._theirs, axis.kind)), len(found)),
            )
            for indices, rows, count in zip((read, write), (found[shared], shared), counts):
                own = (rows[:, None] * axis.step + torch.arange(axis.step)).flatten()
                indices[axis.number] = torch.cat([own, indices[axis.number][count * axis.step :]])
        if list(map(len, read)) != list(map(len, write)):
            return False
        target[_grid(write)] = source[_grid(read)].to(target)
        return True


def _grid(indices: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.view(-1, *[1] * (len(indices) - 1 - n)) for n, x in enumerate(indices))


def _shapes(cfg: CfgNode, vocabulary: Vocabulary) -> Mapping[str, torch.Size]:
    cfg = with_class_counts(cfg, vocabulary)
    cfg.defrost()
    cfg.MODEL.DEVICE = "meta"
    with torch.device("meta"):
        return {key: tensor.shape for key, tensor in build_model(cfg).state_dict().items()}
