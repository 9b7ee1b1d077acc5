"""Mixed precision, on any device."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ..utils.errors import check_choice

PRECISIONS = ("float32", "float16", "bfloat16")


def in_precision(precision: str, device: torch.device | str) -> AbstractContextManager:
    """Return a context that computes in one of PRECISIONS. float32 leaves any autocast as it is."""
    if precision == "float32":
        return nullcontext()
    check_choice("the precision", precision, PRECISIONS)
    return torch.autocast(torch.device(device).type, getattr(torch, precision))


def training_precision(mixed: bool, device: torch.device | str) -> str:
    """Return the precision to train in. Mixed is float16 on a GPU, and bfloat16 on a CPU."""
    if not mixed:
        return "float32"
    return "bfloat16" if torch.device(device).type == "cpu" else "float16"


def set_float32_precision(precision: str) -> None:
    """Allow a GPU to multiply float32 values in TF32, unless `precision` is "highest"."""
    check_choice("FLOAT32_PRECISION", precision, ("highest", "high", "medium"))
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"
