"""Checking that tensors fit a model, and copying them in."""

import logging
from collections.abc import Collection

from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..modeling.relation.prior import SparsePriorTable
from ..utils.errors import InputError, abbreviate

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
RELATION_PARTS = ("relation_backbone.", "roi_heads.relation_head.")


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
