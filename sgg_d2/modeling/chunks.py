"""Applying a row-wise function to a chunk of rows at a time, to save memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def in_chunks(function: Callable[..., Tensor], *tensors: Tensor, size: int = 1024) -> Tensor:
    """Return `function(*tensors)`, computed on at most `size` rows at a time.

    Row i of the function's output must depend only on row i of each tensor. Chunks bound the size
    of its temporaries. With gradients it runs on all rows at once, because autograd would keep the
    temporaries anyway. It also does so while it is traced for an export.
    """
    count = len(tensors[0])
    if count <= size or torch.is_grad_enabled() or torch.jit.is_tracing():
        return function(*tensors)
    num_chunks = math.ceil(count / size)
    step = math.ceil(count / num_chunks)  # equal chunks, so that the last is not a small one
    result = None
    for start in range(0, count, step):
        part = function(*(tensor[start : start + step] for tensor in tensors))
        if result is None:
            result = part.new_empty(count, *part.shape[1:])
        result[start : start + step] = part
    assert result is not None
    return result
