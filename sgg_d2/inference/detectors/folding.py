"""Fold a ResNet's frozen norms into its convolutions, which saves several passes over each map."""

from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

# In timm's and Hugging Face's ResNets, each of these norms reads that convolution's output.
_NORM_OF_CONVOLUTION = {
    "conv1": "bn1",
    "conv2": "bn2",
    "conv3": "bn3",
    "convolution": "normalization",
}
_EPSILON = 1e-5  # fixed in all of Hugging Face's frozen norms


def fold_frozen_norms(model: nn.Module) -> None:
    """Change a Hugging Face detector in place, so that it computes the same without those norms."""
    for parent in list(model.modules()):
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            follows = type(parent) is nn.Sequential or _NORM_OF_CONVOLUTION.get(name) == norm_name
            is_frozen_norm = type(norm).__name__.endswith("FrozenBatchNorm2d")
            if follows and is_frozen_norm and type(layer) is nn.Conv2d:
                _fold(norm, layer)
                setattr(parent, norm_name, nn.Identity())


def _fold(norm: Any, convolution: nn.Conv2d) -> None:
    statistics = norm.running_mean, norm.running_var, _EPSILON
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics, norm.weight, norm.bias
    )
