"""Short names for the types that a model's parts pass to each other."""

from typing import Any

from detectron2.layers import ShapeSpec
from torch import Tensor

Inputs = list[dict[str, Any]]  # a dict for each image, as docs/model-structure.md describes it
Features = dict[str, Tensor]  # a backbone's maps, by name
Shapes = dict[str, ShapeSpec]  # the channels and strides of those maps
Losses = dict[str, Tensor]
