"""Moving a whole batch between the host and a device in a few copies."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

_Value = TypeVar("_Value")


def to_device(value: _Value, device: torch.device | str) -> _Value:
    """Return `value` with its tensors on `device`, in one copy for each dtype.

    A copy takes a GPU about as long for one box as for thousands, so `Instances.to` on each image
    of a batch would spend most of its time waiting.

    Args:
        value: A tensor, Boxes, Instances or dataclass, or any lists, tuples and dicts of those.
    """
    device = torch.empty(0, device=device).device  # with its index, as tensors have it
    groups: dict[tuple, list[Tensor]] = defaultdict(list)

    def collect(tensor: Tensor) -> Tensor:
        if tensor.device != device:
            groups[tensor.device, tensor.dtype, tensor.requires_grad].append(tensor)
        return tensor

    collected = _map_tensors(collect, value, device)
    if not groups:
        return collected
    moved: dict[int, Tensor] = {}
    for tensors in groups.values():
        moved.update(zip(map(id, tensors), _move_together(tensors, device)))
    return _map_tensors(lambda tensor: moved.get(id(tensor), tensor), collected, device)


def _move_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors of one dtype as a single buffer, and return views of it in their shapes."""
    compact = list(map(_without_repeats, tensors))
    buffer = torch.cat([x.flatten() for x in compact])
    # The host must wait for what it is going to read. A device reads in the order of its queue.
    buffer = buffer.to(device, non_blocking=buffer.is_cpu)
    parts = buffer.split_with_sizes([x.numel() for x in compact])
    return [part.view(x.shape).expand_as(full) for part, x, full in zip(parts, compact, tensors)]


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo `expand`, which gives a box its `pred_class_boxes` without storing each one."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any, device: torch.device) -> Any:
    """Return a copy of `value` with `function` applied to its tensors."""

    def visit(part: Any) -> Any:
        if isinstance(part, Tensor):
            return function(part)
        if type(part) in (list, tuple):
            return type(part)(map(visit, part))
        if isinstance(part, Instances):
            return Instances(part.image_size, **visit(part.get_fields()))
        if type(part) is dict:
            return {key: visit(item) for key, item in part.items()}
        if isinstance(part, Boxes) or is_dataclass(part):
            result = copy.copy(part)
            vars(result).update(visit(vars(part)))
            return result
        return part.to(device) if hasattr(part, "to") else part  # masks and keypoints

    return visit(value)
