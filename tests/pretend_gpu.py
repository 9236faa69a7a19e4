"""A GPU's rules on a machine without one.

torch's meta and fake tensors hold no values, so no solver runs on them. Here every tensor really
lies on the CPU, and its memory carries a mark that makes it pass for one on `cuda:0`. Code then
takes its CUDA branches, and fails as it would there if it mixes devices or hands one to numpy.
It shows nothing of kernels, precision or memory.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# These take tensors of any two devices.
CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return [tensor for part in parts for tensor in tensors_in(part)]
    return []


def placed(result, gpu, sources):
    """`result` on that device. One that is a source on the other device is copied there."""
    theirs = [source.untyped_storage() for source in sources]
    if isinstance(result, Tensor) and any(result.untyped_storage() is own for own in theirs):
        if on_gpu(result) == gpu:
            return result
        result = result.clone()
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = gpu
    return result


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = tensors_in((args, kwargs))
        gpu = any(map(on_gpu, tensors))
        if name == "__get__":
            return self.attribute(function, args[0]) if gpu else function(*args)
        if name in ("cpu", "cuda"):
            return placed(args[0], name == "cuda", tensors)
        if name in ("to", "type_as"):
            return self.move(*args, **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and gpu and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if gpu and kwargs.get("generator"):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            return placed(function(*args, **kwargs), gpu, tensors)
        if name in CROSSING or not gpu:
            return function(*args, **kwargs)

        checked = tensors
        if name in INDEXING and on_gpu(args[0]):  # its indices may lie on the CPU
            checked = tensors_in(args[2:])
        if name == "__setitem__" and not tensors_in(args[1]) and is_basic(args[1]):
            checked = []  # a plain copy
        if any(tensor.ndim and not on_gpu(tensor) for tensor in checked) or kwargs.get("generator"):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        return placed(function(*args, **kwargs), True, tensors)

    def attribute(self, getter, tensor):
        own = {"device": CUDA, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        return own[name] if name in own else placed(getter(tensor), True, ())

    def move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            device = CUDA
        if device and device.type == "meta":
            return tensor.to(device, dtype)
        gpu = device.type == "cuda" if device else on_gpu(tensor)
        return placed(tensor.to(dtype or tensor.dtype, copy=copy), gpu, [tensor])


def is_basic(index):
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, int | slice) for part in parts)


@contextmanager
def pretend_gpu():
    """It holds for the calling thread."""
    empty, autocast = torch.empty, torch.autocast.__init__
    load = PreTrainedModel.from_pretrained.__func__
    stream = SimpleNamespace(is_capturing=bool)

    def unpinned(*args, pin_memory=False, **kwargs):
        return empty(*args, **kwargs)

    def cast_on_the_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    def loaded_and_moved(kind, *args, device_map=None, **kwargs):
        """transformers would copy the weights in other threads."""
        result = load(kind, *args, **kwargs)
        if device_map:
            (result[0] if isinstance(result, tuple) else result).to(device_map[""])
        return result

    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (8, 0),
        "get_device_name": "a pretend GPU",
        "mem_get_info": (2**32, 2**32),
        **dict.fromkeys(["set_device", "synchronize", "get_rng_state", "set_rng_state"]),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "default_generators", [SimpleNamespace(manual_seed=int)])
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(torch.accelerator, "current_stream", lambda: stream)
        patch.setattr(torch, "empty", unpinned)
        patch.setattr(torch.autocast, "__init__", cast_on_the_cpu)
        patch.setattr(PreTrainedModel, "from_pretrained", classmethod(loaded_and_moved))
        with Rules():
            yield
