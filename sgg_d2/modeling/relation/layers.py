"""Small layers and tensor functions that several predictors share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(input_dim: int, dim: int) -> nn.Sequential:
    """Return two linear layers of `dim` outputs each, with a ReLU between them."""
    return nn.Sequential(nn.Linear(input_dim, dim), nn.ReLU(), nn.Linear(dim, dim))


def normal_linear(input_dim: int, output_dim: int, std: float = 0.01) -> nn.Linear:
    """Return a linear layer with normally distributed weights and a zero bias."""
    layer = nn.Linear(input_dim, output_dim)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class BatchNorm(nn.BatchNorm1d):
    """Batch norm for (n, channels, ...) that also accepts no row or one."""

    def forward(self, x: Tensor) -> Tensor:
        use_batch_statistics = self.training and len(x) > 1
        momentum = self.momentum or 0.0
        if use_batch_statistics:
            # Start with a plain running mean. At a low momentum, statistics that start at 0 and 1
            # would stay far from the true ones throughout a short run.
            assert self.num_batches_tracked is not None
            momentum = max(momentum, 1 / int(self.num_batches_tracked.add_(1)))
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        return F.batch_norm(x, *tensors, use_batch_statistics, momentum, self.eps)


def linear_terms(layer: Any, *inputs: Tensor) -> list[Tensor]:
    """Split the linear `layer(torch.cat(inputs, dim=1))` into one term for each input.

    The terms sum to the layer's output, and the first includes the bias. The inputs may differ in
    their number of rows. So a term can be computed once for each box, and then indexed by pair.
    """
    weights = layer.weight.split([x.shape[1] for x in inputs], dim=1)
    return [
        F.linear(x, weight, layer.bias if index == 0 else None)
        for index, (x, weight) in enumerate(zip(inputs, weights))
    ]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]`, faster and with a backward pass that is deterministic on a CPU."""
    return values.index_select(0, rows)


def group_sum(groups: Tensor, values: Tensor, num_groups: int) -> Tensor:
    """Return the (num_groups, dim) sums of (n, dim) `values`, whose (n,) `groups` count from 0."""
    if torch.jit.is_tracing():  # exported to ONNX, index_add keeps only one row of each group
        return (torch.arange(num_groups)[:, None] == groups).to(values.dtype) @ values
    values = values.to(torch.promote_types(values.dtype, torch.float32))  # float16 overflows
    return values.new_zeros(num_groups, values.shape[1]).index_add(0, groups, values)


def group_sizes(groups: Tensor, num_groups: int) -> Tensor:
    """Return the (num_groups, 1) number of rows in each group.

    Unlike `bincount`, this exports to ONNX and does not wait for a GPU.
    """
    return group_sum(groups, torch.ones_like(groups, dtype=torch.float32)[:, None], num_groups)


def group_mean(groups: Tensor, values: Tensor, num_groups: int, eps: float = 0.0) -> Tensor:
    """Return each group's sum divided by (its size + `eps`). An empty group gives zeros."""
    sums = group_sum(groups, values, num_groups)
    return sums / (group_sizes(groups, num_groups) + eps).clamp(min=1)
