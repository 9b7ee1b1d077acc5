"""Build a model, check that saved tensors fit it, and copy them in, also under other names."""

import logging
import traceback
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, ResNet, build_model
from torch import Tensor, nn

from ..config.loading import with_values
from ..graph.renaming import ClassMapper
from ..graph.vocabulary import Vocabulary
from ..modeling import SceneGraphRCNN
from ..modeling.registries import meta_architecture
from ..modeling.relation.prior import SparsePriorTable
from ..modeling.vocabulary import differing_kinds, with_class_counts
from ..utils.errors import InputError, abbreviate, check_choice

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
RELATION_PARTS = ("relation_backbone.", "roi_heads.relation_head.")


def build_any_model(cfg: CfgNode) -> Any:
    """Run Detectron2's `build_model`, and turn its complaint about a setting into an InputError."""
    # Its anchor generator calls this in a way that today's torch warns about.
    warnings.filterwarnings("ignore", message="torch.meshgrid")
    try:
        return build_model(cfg)
    except (AssertionError, KeyError) as error:  # how stock parts report a bad setting
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if "detectron2" not in Path(frame.filename).parts:
            raise
        cause = f"{frame.name}: {frame.line} ({error!r})"
        raise InputError(f"Detectron2 cannot build the model as configured: {cause}") from None


def build_scene_graph_model(cfg: CfgNode, vocabulary: Vocabulary) -> SceneGraphRCNN:
    """Build a SceneGraphRCNN with fresh weights, whose layers are sized for `vocabulary`."""
    meta_architecture(cfg)
    choices = [name for name, entry in META_ARCH_REGISTRY if issubclass(entry, SceneGraphRCNN)]
    check_choice("MODEL.META_ARCHITECTURE", cfg.MODEL.META_ARCHITECTURE, choices)
    model = build_any_model(with_class_counts(cfg, vocabulary))
    model.vocabulary = vocabulary  # its tables are filled once any weights have been loaded
    return model


def build_shapes_only(cfg: CfgNode, vocabulary: Vocabulary) -> SceneGraphRCNN:
    """Build the model on the "meta" device, where tensors have shapes and take no memory."""
    with torch.device("meta"):
        return build_scene_graph_model(with_values(cfg, {"MODEL.DEVICE": "meta"}), vocabulary)


def needed_tensors(model: nn.Module) -> State:
    """Return the model's tensors that weights must have, by key."""
    # Batch norm's step count plays no part at a fixed momentum, and frozen norms have none.
    state = {k: v for k, v in model.state_dict().items() if not k.endswith("num_batches_tracked")}
    return without(state, sparse_keys(model))


def sparse_keys(model: nn.Module) -> set[str]:
    """Return the keys of the tables whose size depends on the data. They check it themselves."""
    return {
        f"{name}.{key}"
        for name, module in model.named_modules()
        if isinstance(module, SparsePriorTable)
        for key in module.STORED_KEYS
    }


def without(state: State, keys: Collection[str]) -> State:
    """Return the tensors whose keys are not among `keys`."""
    return {key: tensor for key, tensor in state.items() if key not in keys}


def self_filling_keys(model: nn.Module) -> set[str]:
    """Return the keys of the tables that are not learned, and that `set_vocabulary` can fill."""
    return {
        f"{name}.{buffer}"
        for name, module in model.named_modules()
        if name and hasattr(module, "set_vocabulary")
        for buffer, _ in module.named_buffers(recurse=False)
    }


def copy_tensors(model: nn.Module, state: State) -> None:
    """Copy those of the tensors that the model has a place for, and log the others."""
    # The model's own state dict has the version tags that its norm layers expect.
    merged = model.state_dict()
    unused = without(state, merged.keys() | sparse_keys(model))
    if unused:
        logger.info(f"These weights are not used: {name_parts(unused, state)}.")
    merged.update(without(state, unused))
    model.load_state_dict(merged)


def load_stock_model(model: nn.Module, state: State) -> None:
    """Load every tensor into a stock Detectron2 model; raise if one is missing or misshaped."""
    # Weights from Caffe2 have no norm statistics, and then the fresh ones are right.
    statistics = [key for key in model.state_dict() if ".norm.running_" in key]
    check_complete(model, state, optional=statistics)
    copy_tensors(model, state)


def check_complete(model: nn.Module, state: State, optional: Collection[str]) -> None:
    """Raise unless `state` has each of the model's tensors in its shape, but for the `optional`."""
    needed = needed_tensors(model)
    check_shapes(misshaped_keys(state, needed), state, needed)
    missing = [key for key in needed if key not in state and key not in optional]
    if missing:
        raise InputError(
            f"{len(missing)} of the model's tensors are missing: {abbreviate(missing, 3)}"
        )
    check_resnet_depths(model, state, needed)


def has_prefix(state: State, prefix: str) -> bool:
    """Return whether any key starts with `prefix`."""
    return any(key.startswith(prefix) for key in state)


def misshaped_keys(state: State, needed: State) -> list[str]:
    """Return the keys that both have, with different shapes."""
    return [key for key in needed if key in state and state[key].shape != needed[key].shape]


def check_shapes(misshaped: list[str], state: State, needed: State) -> None:
    """Raise an InputError that describes the first of the `misshaped` keys, if there are any."""
    if not misshaped:
        return
    key = misshaped[0]
    more = f" ({len(misshaped) - 1} more differ)" if len(misshaped) > 1 else ""
    raise InputError(
        f"{key} has the shape {tuple(state[key].shape)}, and the model needs "
        f"{tuple(needed[key].shape)}{more}"
    )


def check_resnet_depths(model: nn.Module, state: State, needed: State) -> None:
    """Raise if `state` has a ResNet of another depth than the model's, whose keys mostly match."""
    for name, module in model.named_modules():
        if not (isinstance(module, ResNet) and has_prefix(state, f"{name}.")):
            continue
        # Norm statistics do not count, since Caffe2's weights have none.
        keys = [key for key in needed if key.startswith(f"{name}.") and ".running_" not in key]
        missing = [key for key in keys if key not in state]
        stages = tuple(f"{name}.{stage}." for stage in module.stage_names)
        weights = [key for key in state if key.startswith(stages) and key.endswith("weight")]
        surplus = [key for key in weights if key not in needed]
        if missing or surplus:
            examples = abbreviate(missing + surplus, 3)
            raise InputError(f"its ResNet is not the one configured; see {examples}")


def name_parts(keys: Collection[str], among: Collection[str]) -> str:
    """Name the largest modules that consist of `keys` alone. `among` are all the model's keys."""

    def ancestors(key: str) -> list[str]:
        return [key.rsplit(".", n)[0] for n in range(key.count("."), -1, -1)]

    mixed_modules = {"roi_heads"}.union(*map(ancestors, set(among) - set(keys)))
    parts = (next(x for x in ancestors(key) if x not in mixed_modules) for key in keys)
    return ", ".join(dict.fromkeys(parts))


@dataclass
class _NameAxis:
    """A tensor's axis that has `step` entries for each name, then any others such as background."""

    dim: int
    kind: str
    step: int


class NameTransfer:
    """Copies saved tensors into a model with other names, entry by entry.

    It finds the axes that run over names by building the model with one name more. So it needs no
    list of layers, and serves any registered part.

    Attributes:
        axes: For the key of each tensor that depends on names that differ, its axes over them.
    """

    def __init__(self, cfg: CfgNode, saved_names: Vocabulary, model_names: Vocabulary) -> None:
        self._saved_names = saved_names
        self._model_names = model_names
        self.axes: dict[str, list[_NameAxis]] = {}
        kinds = differing_kinds(saved_names, model_names)
        tensors = build_shapes_only(cfg, model_names).state_dict() if kinds else {}
        for kind in kinds:
            one_more: dict = {kind: map(str, range(len(getattr(model_names, kind)) + 1))}
            larger = build_shapes_only(cfg, replace(model_names, **one_more)).state_dict()
            for key in larger.keys() & tensors.keys():
                for dim, (before, after) in enumerate(zip(tensors[key].shape, larger[key].shape)):
                    if after != before:
                        self.axes.setdefault(key, []).append(_NameAxis(dim, kind, after - before))

    @torch.no_grad()
    def copy(self, key: str, source: Tensor, target: Tensor) -> bool:
        """Copy the shared names' entries. Return False if the shapes differ in more than names."""
        if source.ndim != target.ndim:
            return False
        read = [torch.arange(size) for size in source.shape]
        write = [torch.arange(size) for size in target.shape]
        for axis in self.axes[key]:
            saved_ids = torch.from_numpy(ids_among(self._saved_names, self._model_names, axis.kind))
            shared = torch.nonzero(saved_ids >= 0)[:, 0]
            saved_count = len(getattr(self._saved_names, axis.kind))
            read[axis.dim] = _entries(read[axis.dim], saved_ids[shared], saved_count, axis.step)
            write[axis.dim] = _entries(write[axis.dim], shared, len(saved_ids), axis.step)
        if list(map(len, read)) != list(map(len, write)):
            return False
        target[_grid(write)] = source[_grid(read)].to(target)
        return True


def ids_among(saved: Vocabulary, model: Vocabulary, kind: str) -> np.ndarray:
    """Return the saved id of each of the model's names, whatever its case or hyphens, or -1."""
    return ClassMapper(Vocabulary(getattr(saved, kind))).ids(getattr(model, kind))


def _entries(axis: Tensor, ids: Tensor, count: int, step: int) -> Tensor:
    """Return an axis's entries for the names `ids`, and those that follow all `count` names."""
    of_names = (ids[:, None] * step + torch.arange(step)).flatten()
    return torch.cat([of_names, axis[count * step :]])


def _grid(indices: list[Tensor]) -> tuple[Tensor, ...]:
    """Shape an index for each axis so that together they select every combination."""
    return tuple(x.view(-1, *[1] * (len(indices) - 1 - dim)) for dim, x in enumerate(indices))
