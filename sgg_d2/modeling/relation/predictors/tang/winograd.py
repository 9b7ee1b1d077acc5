"""A 3 x 3 convolution of many small maps, with a third of the multiplications.

This is F(4 x 4, 3 x 3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks"
(2016). A kernel and each 6 x 6 tile of a map are taken to 36 points, multiplied there, and taken
back to 4 x 4 outputs. The maps are small, so each of those steps is one matrix product.
"""

import math

import torch
from torch import Tensor, nn

_KERNEL = 3
_OUTPUTS = 4  # of a tile, along one axis
_POINTS = _OUTPUTS + _KERNEL - 1
_FINITE_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)  # these keep the rounding error low


class WinogradConvolution:
    """Computes what `layer` does, up to rounding and without gradients.

    Args:
        layer: A 3 x 3 convolution with a bias and a padding of 1.
        size: The height and width of the maps.
    """

    def __init__(self, layer: nn.Conv2d, size: int) -> None:
        assert layer.bias is not None
        self.bias = layer.bias
        to_points, from_points = _axis_transforms(size)
        self.to_points = _on_both_axes(to_points).flatten(0, 1)
        self.from_points = _on_both_axes(from_points).flatten(0, 1).T
        of_kernel = _powers(_KERNEL).float()
        taps = layer.weight.permute(2, 3, 1, 0).flatten(0, 1)
        self.kernels = torch.tensordot(torch.kron(of_kernel, of_kernel), taps, dims=1)

    def __call__(self, maps: Tensor) -> Tensor:
        """Map (n, in channels, size, size) to (n, out channels, size, size)."""
        count, channels, size, _ = maps.shape
        points = self.to_points @ maps.flatten(2).transpose(1, 2)
        by_point = points.view(-1, _POINTS**2, channels).transpose(0, 1)
        products = (by_point @ self.kernels).transpose(0, 1)
        cells = self.from_points @ products.reshape(count, len(self.to_points), len(self.bias))
        return (cells + self.bias).transpose(1, 2).unflatten(2, (size, size))


def _powers(terms: int) -> Tensor:
    """Return the (points, terms) matrix that evaluates a polynomial at each point."""
    finite = torch.tensor(_FINITE_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
    return torch.cat([finite, at_infinity])


def _axis_transforms(size: int) -> tuple[Tensor, Tensor]:
    """Return the (tiles, points, size) weights of an axis's inputs, and those of its outputs."""
    tiles = math.ceil(size / _OUTPUTS)
    cells = torch.eye(tiles * _OUTPUTS + _KERNEL - 1, dtype=torch.float64)
    starts = range(0, tiles * _OUTPUTS, _OUTPUTS)
    inputs = torch.stack([cells[start : start + _POINTS, 1 : size + 1] for start in starts])
    outputs = torch.stack([cells[start : start + _OUTPUTS, :size] for start in starts])
    return _powers(_POINTS).inverse().T @ inputs, _powers(_OUTPUTS) @ outputs


def _on_both_axes(transform: Tensor) -> Tensor:
    """Turn an axis's (tiles, points, size) weights into a map's (tiles², points², size²)."""
    return torch.kron(transform, transform).float()
