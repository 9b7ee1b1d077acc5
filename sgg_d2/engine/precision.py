"""Arithmetic in fewer bits."""

import torch

from ..errors import check_choice

PRECISIONS = ("float32", "float16", "bfloat16")


def in_precision(precision: str, device: torch.device | str) -> torch.autocast:
    check_choice("the precision", precision, PRECISIONS)
    reduced = precision != "float32"
    dtype = getattr(torch, precision) if reduced else None
    return torch.autocast(torch.device(device).type, dtype, enabled=reduced)


def training_precision(mixed: bool, device: torch.device | str) -> str:
    """float16 on a GPU, as in Detectron2. Few CPUs compute in that."""
    if not mixed:
        return "float32"
    return "bfloat16" if torch.device(device).type == "cpu" else "float16"
