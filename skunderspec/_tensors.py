"""Torch tensors as NumPy arrays, without importing torch."""

from typing import Any


def from_tensor(values: Any) -> Any:
    """The array that a tensor, or a list of them, holds. Anything else is returned as it is.

    NumPy alone refuses a tensor that requires grad, is bfloat16 or lives on another device.
    """
    if isinstance(values, list | tuple) and values and _is_tensor(values[0]):
        return [from_tensor(value) for value in values]
    if not _is_tensor(values):
        return values
    values = values.dequantize() if values.is_quantized else values
    is_narrow = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_narrow else values).numpy(force=True)


def _is_tensor(values: Any) -> bool:
    return hasattr(type(values), "requires_grad")  # on the type: a frame's columns are attributes
