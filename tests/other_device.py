"""A second device for machines that have none. It computes on the CPU, and refuses what a GPU would refuse."""

import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

OTHER = torch.device("meta", 1)  # no index is taken by torch's own meta tensors
aten = torch.ops.aten
TAKE_BOTH = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        layout = local.shape, local.stride(), local.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=OTHER)
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} read a tensor that was left on the other device")

    def tolist(self):
        return self.local.tolist()


class OtherDevice(TorchDispatchMode):
    """While it is entered, OTHER works, with `capacity` bytes. `peak` is the most that were in use."""

    def __init__(self, capacity=float("inf")):
        super().__init__()
        self.peak = 0
        self.products = 0
        self._capacity = capacity
        self._used = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        remote = {id(each.local): each for each in tensors if isinstance(each, Remote)}
        if not remote and kwargs.get("device") != OTHER:
            return func(*args, **kwargs)
        if remote and func not in TAKE_BOTH:
            assert all(isinstance(each, Remote) or not each.ndim for each in tensors), f"{func} mixes two devices"
        stays = kwargs.get("device") in (None, OTHER) and (func not in TAKE_BOTH or isinstance(args[0], Remote))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        self.products += func in (aten.mm.default, aten.addmm.default, aten.addmm_.default)
        args, kwargs = pytree.tree_map_only(Remote, lambda each: each.local, (args, kwargs))
        result = func(*args, **kwargs)
        if not stays:
            return result
        return pytree.tree_map_only(torch.Tensor, lambda each: self._wrapped(each, remote), result)

    def _wrapped(self, local, given):
        if id(local) in given:
            return given[id(local)]
        storage = local.untyped_storage()
        if storage not in self._storages:
            self._storages.add(storage)
            self._take(storage.nbytes())
            weakref.finalize(storage, self._take, -storage.nbytes())
            if self._used > self._capacity:
                raise torch.OutOfMemoryError("out of memory")
        return Remote(local)

    def _take(self, count):
        self._used += count
        self.peak = max(self.peak, self._used)
