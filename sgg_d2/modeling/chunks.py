"""Running row-wise work on a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor


def in_chunks(function: Callable[..., Tensor], *tensors: Tensor, size: int = 1024) -> Tensor:
    """`function(*tensors)`, for a function whose row i depends on row i of `tensors` alone.

    Without gradients it sees about `size` rows at a time, which bounds its temporaries. With
    them it sees all, since the graph would keep the temporaries anyway.
    """
    count = len(tensors[0])
    if count <= size or torch.is_grad_enabled() or torch.jit.is_tracing():
        return function(*tensors)
    step = -(-count // -(-count // size))  # equal chunks, so that the last is not a small one
    result = None
    for start in range(0, count, step):
        part = function(*(tensor[start : start + step] for tensor in tensors))
        if result is None:
            result = part.new_empty(count, *part.shape[1:])
        result[start : start + step] = part
    assert result is not None
    return result
