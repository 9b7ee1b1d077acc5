"""A device that computes on the CPU and is as strict as a GPU about where tensors are.

Registering it changes torch for the whole process, so only a child process may import this.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.float16]
DEVICE, CPU = torch.device("mock", 0), torch.device("cpu")
aten = torch.ops.aten
# A GPU takes these with tensors on both sides.
COPIES = {aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
RECURRENT = {torch.gru_cell, torch.lstm_cell, torch.lstm}  # a device has kernels of its own
# The host waits for these: it needs a value, or the size of a result that depends on the values.
READING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.isin),
}
waits = Counter()  # what has made the host wait for the device so far, by cause


class OnDevice(torch.Tensor):
    def __new__(cls, data):
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        layout.update(dtype=data.dtype, device=DEVICE)
        made = torch.Tensor._make_wrapper_subclass(cls, data.shape, **layout)
        made.host = data
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)


def compute(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_device = any(isinstance(x, OnDevice) for x in tensors)
    wanted = kwargs.get("device") or (DEVICE if on_device else CPU)
    if not on_device and wanted.type != DEVICE.type:
        return func(*args, **kwargs)
    checked = tensors
    if func.overloadpacket in INDEXING:
        checked = [x for x in (args[0], *args[2:3]) if isinstance(x, torch.Tensor)]
    strays = [x for x in checked if not isinstance(x, OnDevice) and x.ndim]
    if on_device and strays and func.overloadpacket not in COPIES:
        raise RuntimeError(f"{func} has tensors on the device and on the CPU")
    waits.update(_causes_of_waiting(func, args, on_device, wanted))
    plain, options = tree_map_only(OnDevice, lambda x: x.host, (args, kwargs))
    result = func(*plain, **options | ({"device": CPU} if "device" in options else {}))
    if wanted.type != DEVICE.type:
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    if func.overloadpacket is aten.copy_:
        return args[0]
    return return_and_correct_aliasing(func, args, kwargs, result)


def _causes_of_waiting(func, args, on_device, wanted):
    """Name each wait that an operation would cause on a GPU. Every copy counts, blocking or not."""
    operation = func.overloadpacket
    if operation in (aten.copy_, aten._to_copy):
        source, target = (args[1], args[0].device) if operation is aten.copy_ else (args[0], wanted)
        if source.device.type != target.type:
            yield "copy to the host" if target.type == "cpu" else "copy to the device"
    elif on_device and operation in INDEXING:
        for tensor in filter(torch.is_tensor, [*args[1], *args[2:3]]):
            if not isinstance(tensor, OnDevice):
                yield "copy to the device"
        for index in args[1]:
            if isinstance(index, OnDevice) and index.dtype == torch.bool:
                yield "mask as index"
    elif on_device and (operation in READING or func is aten.repeat_interleave.Tensor):
        yield operation.__name__
    elif on_device and operation.__name__ == "nms":
        yield "nms"


class _Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return compute(func, args, kwargs or {})


class _Calling(torch.overrides.TorchFunctionMode):
    """For what torch does without its dispatcher, such as making a tensor of a list."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            func, args = torch.tensor, args[1:]
        if func in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        if func in RECURRENT and isinstance(args[0], OnDevice):
            assert all(x.device == DEVICE for x in tree_leaves(args) if torch.is_tensor(x))
            result = func(*tree_map_only(torch.Tensor, lambda x: x.cpu(), args))
            return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), result)
        if func in (torch.Tensor.__setitem__, torch.Tensor.__getitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x).long() if isinstance(x, list) else x for x in parts)
            value = [
                x if torch.is_tensor(x) else torch.tensor(x).to(args[0].dtype) for x in args[2:]
            ]
            args = args[0], index, *value
        return func(*args, **kwargs)


@contextmanager
def running():
    with _Dispatching(), _Calling():
        yield DEVICE
