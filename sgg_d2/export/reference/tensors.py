"""Converting the tensors of one of the paper's checkpoints for a model of ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...utils.errors import InputError
from .keys import BOX_EXTRACTOR, ReferenceKeys

_NORM_EPS = 1e-5  # of Detectron2's FrozenBatchNorm2d
_ATTRIBUTE_EXTRACTOR = "attribute.feature_extractor."


@dataclass
class Conversion:
    """`state` has our keys. The lists have theirs, and `misshaped` the two shapes after each."""

    state: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misshaped: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def plain_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A relation model calls its attribute head by another name than a detector does."""
    return {
        key.replace("attribute_head.", "attribute.", key.startswith("attribute_head.")): tensor
        for key, tensor in tensors.items()
    }


def convert_reference_tensors(
    tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], predictor: str = ""
) -> Conversion:
    """Find each tensor of `wanted`, which is some of a SceneGraphRCNN's state, among `tensors`."""
    plain = plain_keys(tensors)
    rules, result = ReferenceKeys(predictor), Conversion()
    used = _repeats_of_the_box_head(plain)
    for key, like in wanted.items():
        theirs, convert = rules.source(key) or (key, torch.clone)
        used.add(theirs)
        if theirs not in plain:
            if not key.endswith("num_batches_tracked"):
                result.missing.append(theirs)
            continue
        try:
            converted = convert(plain[theirs])
        except (RuntimeError, IndexError, TypeError):  # too few axes, or rows, to be rearranged
            converted = None
        if converted is not None and converted.shape == like.shape:
            result.state[key] = converted.to(like.dtype)
        else:
            shapes = f"{tuple(plain[theirs].shape)}, for our {tuple(like.shape)}"
            result.misshaped.append(f"{theirs} {shapes}")
    result.unused = [original for original, key in zip(tensors, plain) if key not in used]
    if not (result.missing or result.misshaped):
        _fold_norms(result.state)
    return result


def _repeats_of_the_box_head(tensors: Mapping[str, Tensor]) -> set[str]:
    """The attribute head's extractor is the box head's, saved under a second name."""
    repeats = {key for key in tensors if key.startswith(_ATTRIBUTE_EXTRACTOR)}
    for key in sorted(repeats):
        first = BOX_EXTRACTOR + key.removeprefix(_ATTRIBUTE_EXTRACTOR)
        if first in tensors and not torch.equal(tensors[key], tensors[first]):
            raise InputError(
                f"{key} differs from {first}; only an attribute head that shares the box "
                "head's layers can be imported"
            )
    return repeats


def _fold_norms(state: dict[str, Tensor]) -> None:
    """Their frozen batch norm has no epsilon. Statistics of 0 and 1 - eps take ours out."""
    names = ("weight", "bias", "running_mean", "running_var")
    for key in [key for key in state if key.endswith(".norm.running_var")]:
        keys = [key.removesuffix("running_var") + name for name in names]
        weight, bias, mean, variance = (state[k].double() for k in keys)
        weight = weight / variance.sqrt()
        folded = weight, bias - mean * weight, mean * 0, torch.full_like(mean, 1 - _NORM_EPS)
        state.update(zip(keys, (tensor.float() for tensor in folded)))
