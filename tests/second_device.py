"""A stand-in for a GPU, which holds real values on the CPU and obeys CUDA's rules on devices.

It registers a torch backend for good, so it needs a process of its own. It rests on private names
of torch 2.13: see `IS_AVAILABLE`.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

IS_AVAILABLE = torch.__version__ >= "2.13" and all(
    hasattr(backend_registration, name)
    for name in ("_DummyBackendModule", "_setup_privateuseone_for_python_backend")
)
KIND, CPU, aten = "standin", torch.device("cpu"), torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPYING = {aten.copy_, aten._to_copy}
# The host needs a value, or the size of a result.
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.bincount, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive),
    *(aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd),
}


@dataclass
class State:
    n_waits: int = 0  # how often the host would have waited for the device
    has_doubles: bool = True  # MPS has none


state = State()


@contextmanager
def second_device():
    """Gives the device, on which tensors can be made and used inside this context."""
    _register()
    with (
        patch.object(torch.nn.Module, "_apply", _apply_by_swapping),
        torch.autograd.set_multithreading_enabled(False),
        _Constructors(),
        _Dispatch(),
    ):
        yield torch.device(KIND, 0)


def _apply_by_swapping(module, *args, _apply=torch.nn.Module._apply, **kwargs):
    """``Module.to`` must keep each Parameter, as it does on CUDA."""
    with patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
        return _apply(module, *args, **kwargs)


@contextmanager
def suspended():
    """For work on the CPU alone, which is several times faster so."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@cache
def _register():
    class Backend(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

        def get_rng_state(self, device=None):
            return torch.get_rng_state()

        def set_rng_state(self, new_state, device=None):
            pass

    backend_registration._setup_privateuseone_for_python_backend(KIND, Backend())
    autocast = torch.library.Library("_", "IMPL")  # it runs, and does nothing
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return autocast  # the cache keeps it alive


class Placed(torch.Tensor):
    """A tensor on the device, whose values are those of ``held``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {}
        if held.layout == torch.strided:
            layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=torch.device(KIND, 0), **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __repr__(self):
        return f"Placed({self.held})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a GPU tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support deepcopy")
        memo[id(self)] = copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __reduce_ex__(self, protocol):
        raise RuntimeError("A GPU tensor is pickled, and would not load without a GPU.")


def _is_placed(value):
    return isinstance(value, Placed)


def _names_it(device):
    return device is not None and torch.device(device).type == KIND


def _tensors_in(values):
    flat = [item for value in values for item in (value if type(value) is list else [value])]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _held(value):
    if type(value) in (list, tuple):
        return [_held(item) for item in value]
    return value.held if _is_placed(value) else value


def _placed(value, owners):
    """An operation in place gives back the tensor that it was given."""
    if isinstance(value, list | tuple):
        return type(value)(_placed(item, owners) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not state.has_doubles:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return owners[id(value)] if id(value) in owners else Placed(value)


def _run(operation, args, kwargs):
    tensors = _tensors_in([*args, *kwargs.values()])
    target = kwargs.get("device")
    if not any(map(_is_placed, tensors)) and not _names_it(target):
        return operation(*args, **kwargs)
    is_mutable, kind = operation._schema.is_mutable, operation.overloadpacket
    writes_host = is_mutable and isinstance(args[0], torch.Tensor) and not _is_placed(args[0])
    ends_on_host = writes_host or not (target is None or _names_it(target))
    if kind in _COPYING:
        _check_copy(kind, args, kwargs, ends_on_host)
    else:
        _check_devices(kind, args, kwargs, tensors, writes_host)

    owners = {id(tensor.held): tensor for tensor in tensors if _is_placed(tensor)}
    options = {name: CPU if name == "device" else _held(value) for name, value in kwargs.items()}
    results = operation(*_held(args), **options)
    if ends_on_host:
        return results
    results = _placed(results, owners if is_mutable else {})
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, results)
    return results


def _check_copy(kind, args, kwargs, ends_on_host):
    source = args[1] if kind is aten.copy_ else args[0]
    blocks = not (kwargs.get("non_blocking") or args[2:] == (True,))
    if ends_on_host and not blocks:
        raise RuntimeError("A non_blocking copy to the host may be read while it is written.")
    state.n_waits += blocks and _is_placed(source) == ends_on_host


def _check_devices(kind, args, kwargs, tensors, writes_host):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {kind}")
    is_mixed = any(map(_is_placed, tensors))
    if kind in _INDEXING:  # indices may stay on the host, at the price of a wait
        indices = [index for index in args[1] if index is not None]
        state.n_waits += any(i.dtype == torch.bool or not _is_placed(i) for i in indices)
        tensors = [value for value in (args[0], *args[2:]) if isinstance(value, torch.Tensor)]
    if is_mixed and (writes_host or any(t.ndim and not _is_placed(t) for t in tensors)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {kind}")
    state.n_waits += kind in _WAITING


class _Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the guard is slow

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """The calls that make tensors of Python values, which bypass the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, is_placed = kwargs or {}, bool(args) and _is_placed(args[0])
        if is_placed and function is torch.Tensor.new_tensor:
            like, *args = args
            function, is_placed = torch.tensor, False
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
        if is_placed and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            tensor, index, *values = args
            index = tuple(map(_as_index, index if isinstance(index, tuple) else (index,)))
            values = [torch.as_tensor(v, dtype=tensor.dtype) for v in values]
            return function(tensor, index, *values)
        makers = torch.tensor, torch.as_tensor, torch.sparse_csr_tensor
        if function in makers and _names_it(kwargs.get("device")) and not is_placed:
            made = function(*args, **kwargs | {"device": CPU})
            return made.to(kwargs["device"]) if made.layout == torch.strided else Placed(made)
        return function(*args, **kwargs)


def _as_index(index):
    is_array = isinstance(index, list) or (hasattr(index, "__array_interface__") and index.ndim)
    return torch.as_tensor(index) if is_array else index
