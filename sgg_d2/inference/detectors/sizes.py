"""The image sizes that each kind of Hugging Face detector can take."""

import logging
from typing import Any

from ...utils.errors import InputError

logger = logging.getLogger(__name__)

_PYRAMID_KINDS = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")  # they add maps of several strides
_FIXED_SIZE_KINDS = ("lw_detr", "owlvit", "owlv2")


def processor_sizes(name: str, processor: Any, config: Any, size: int | None) -> dict[str, Any]:
    """Return the arguments that make an image processor resize to a short side of `size`.

    All of the processor's own sizes are scaled alike, and rounded to what the model can take.

    Args:
        name: The model's name, for messages.
        config: The model's `transformers` config.
        size: With None, the processor keeps its sizes.
    """
    if size is None:
        return {}
    short_side = min(_sides(processor.size).values())
    has_fixed_anchors = getattr(config, "anchor_image_size", None) is not None
    if size != short_side and (config.model_type in _FIXED_SIZE_KINDS or has_fixed_anchors):
        raise InputError(f"{name} takes only images of its own size, {short_side}, and not {size}")
    step = _size_step(config)

    def scaled(sizes: Any) -> dict[str, int]:
        steps = {key: round(x * size / short_side / step) for key, x in _sides(sizes).items()}
        return {key: max(count, 1) * step for key, count in steps.items()}

    arguments = {"size": scaled(processor.size)}
    if getattr(processor, "pad_size", None):
        arguments["pad_size"] = scaled(processor.pad_size)
    if size % step:
        used = min(arguments["size"].values())
        logger.warning(f"{name} needs a size that is a multiple of {step}, so {used} is used.")
    return arguments


def _sides(sizes: Any) -> dict[str, int]:
    return {key: size for key, size in dict(sizes).items() if size}


def _size_step(config: Any) -> int:
    """Return the number that the sides of the model's images must be a multiple of."""
    if config.model_type in _PYRAMID_KINDS:
        return max(config.feat_strides)
    if config.model_type == "rf_detr":
        return config.backbone_config.patch_size * config.backbone_config.num_windows
    return 1
