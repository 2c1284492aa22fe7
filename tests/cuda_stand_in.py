"""A GPU that computes on the CPU, and refuses what a real one refuses.

A tensor is on it if its storage has a tag. It has its own random numbers. It says nothing about
real kernels, their speed or their rounding.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
RANDOM = {"rand", "randn", "randint", "rand_like", "randn_like", "multinomial"}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}


def on_gpu(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def tagged(result):
    for value in tree_leaves(result):
        if isinstance(value, Tensor):
            value.untyped_storage().on_gpu = True
    return result


class StandIn(TorchFunctionMode):
    def __init__(self):
        self.generator = torch.Generator()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__" and on_gpu(args[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = getattr(func.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else tagged(func(*args))
        if name in ("to", "cpu", "cuda"):
            return self.moved(name, args, kwargs)
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):  # an index may be anywhere
            tensors = [x for x in (args[0], *args[2:]) if isinstance(x, Tensor)]
        there = any(map(on_gpu, tensors))
        if name in MAY_MIX or name == "__setitem__" and isinstance(args[1], slice):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            result = self.computed(func, args, kwargs, there)
            return tagged(result.clone()) if there else result
        if there and any(x.ndim and not on_gpu(x) for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = self.computed(func, args, kwargs, there)
        return tagged(result) if there else result

    def computed(self, func, args, kwargs, there):
        if not there or func.__name__ not in RANDOM:
            return func(*args, **kwargs)
        host = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = func(*args, **kwargs)
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)
        return result

    def moved(self, name, args, kwargs):
        tensor, *rest = args
        copy = kwargs.pop("copy", False)
        if rest and isinstance(rest[0], Tensor):
            device, dtype = CUDA if on_gpu(rest[0]) else CPU, rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*[name] * (name != "to"), *rest, **kwargs)
        there = device.type == "cuda" if device else on_gpu(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=copy or there != on_gpu(tensor))
        return tagged(result) if there else result


@contextmanager
def stand_in():
    mode = StandIn()
    generator = mode.generator
    answers = {
        "is_available": lambda: True,
        "get_device_name": lambda *_: "a stand-in",
        "mem_get_info": lambda *_: (10**10, 10**10),
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }
    with pytest.MonkeyPatch.context() as patch, mode:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # for Adam
        yield
