"""Arithmetic in fewer bits."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ..utils.errors import check_choice

PRECISIONS = ("float32", "float16", "bfloat16")


def in_precision(precision: str, device: torch.device | str) -> AbstractContextManager:
    """float32 leaves a caller's own autocast as it is."""
    if precision == "float32":
        return nullcontext()
    check_choice("the precision", precision, PRECISIONS)
    return torch.autocast(torch.device(device).type, getattr(torch, precision))


def training_precision(mixed: bool, device: torch.device | str) -> str:
    """float16 on a GPU, as in Detectron2. Few CPUs compute in that."""
    if not mixed:
        return "float32"
    return "bfloat16" if torch.device(device).type == "cpu" else "float16"
