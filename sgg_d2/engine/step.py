"""One step of training, in full or mixed precision and on any device."""

import time
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..modeling.precision import in_precision
from ..utils.errors import abbreviate
from ..utils.system import uninterrupted


class _ReachingAll(torch.autograd.Function):
    """The loss, whose backward pass reaches each of some parameters and adds nothing to them.

    Processes wait for each other's gradient of every parameter, also of one that a config or a
    batch does not use. DistributedDataParallel's own remedy searches the graph in each step.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * (len(context.needs_input_grad) - 1)


class TrainingStep(SimpleTrainer):
    """Detectron2's AMPTrainer runs only on CUDA, and neither of its trainers names the images."""

    last_finished: int | None = None

    def __init__(self, model: Any, loader: Any, optimizer: Any, precision: str) -> None:
        super().__init__(model, loader, optimizer)
        self._precision, self._device = precision, next(model.parameters()).device
        self.grad_scaler = torch.GradScaler(self._device.type, enabled=precision == "float16")
        parallel = isinstance(model, DistributedDataParallel)
        self._shared = [x for x in model.parameters() if x.requires_grad and parallel]

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start
        try:
            with in_precision(self._precision, self._device):
                losses = self.model(batch)
        except FloatingPointError:  # from the RPN
            raise _diverged("the proposals are not finite", batch) from None
        losses = losses if isinstance(losses, dict) else {"total_loss": losses}
        self.optimizer.zero_grad()
        each = torch.cat([loss.float().view(1) for loss in losses.values()])
        self.grad_scaler.scale(_ReachingAll.apply(each.sum(), *self._shared)).backward()

        values = dict(zip(losses, each.detach().cpu()))  # one copy, since each waits for the GPU
        if bad := [f"{name} is {float(x)}" for name, x in values.items() if not x.isfinite()]:
            raise _diverged(bad[0], batch)
        self._write_metrics(values, data_time)
        self.grad_scaler.unscale_(self.optimizer)  # a fused optimizer would do it after clipping
        with uninterrupted():
            self.grad_scaler.step(self.optimizer)
            self.grad_scaler.update()
            self.last_finished = self.iter

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("grad_scaler"):  # a run may go on in another precision
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


def _diverged(problem: str, batch: list[dict[str, Any]]) -> FloatingPointError:
    ids = dict.fromkeys(repr(x.get("image_id", x.get("file_name"))) for x in batch)
    return FloatingPointError(f"{problem} on the image{'s' * (len(ids) > 1)} {abbreviate(ids, 64)}")
