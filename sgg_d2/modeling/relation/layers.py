"""Small pieces that several predictors are made of."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(input_dim: int, dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, dim), nn.ReLU(), nn.Linear(dim, dim))


def normal_linear(input_dim: int, output_dim: int, std: float = 0.01) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def in_parts(layer: Any, *inputs: Tensor) -> list[Tensor]:
    """The terms that sum to a linear `layer` of `inputs` side by side; each has its own rows."""
    weights = layer.weight.split([x.shape[1] for x in inputs], dim=1)
    return [
        F.linear(x, weight, None if index else layer.bias)
        for index, (x, weight) in enumerate(zip(inputs, weights))
    ]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, but quicker, and with a backward pass that is deterministic on a CPU."""
    return values.index_select(0, rows)


def sum_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """(count, dim): the sum of each group's rows."""
    if torch.jit.is_tracing():  # exported, index_add keeps only one row of each group
        return (torch.arange(count)[:, None] == groups).to(values.dtype) @ values
    wide = values.to(torch.promote_types(values.dtype, torch.float32))  # float16 overflows
    return wide.new_zeros(count, values.shape[1]).index_add(0, groups, wide)


def group_sizes(groups: Tensor, count: int) -> Tensor:
    """(count, 1). Unlike bincount, it exports, and does not wait for a GPU."""
    return sum_by(groups, torch.ones_like(groups, dtype=torch.float32)[:, None], count)


def mean_by(groups: Tensor, values: Tensor, count: int, eps: float = 0.0) -> Tensor:
    """(count, dim): the sum of each group's rows over (its size + eps); 0 for an empty group."""
    return sum_by(groups, values, count) / (group_sizes(groups, count) + eps).clamp(min=1)
