"""Images in any usual layout and range, as matplotlib draws them."""

from typing import Any

import numpy as np

from skunderspec._tensors import from_tensor

_MAX_CHANNELS = 4


def channels_last(image: np.ndarray) -> np.ndarray:
    """(height, width, n_channels), from channels first, last or absent."""
    if image.ndim == 2:
        return image[..., None]
    is_last = image.shape[2] <= _MAX_CHANNELS and image.shape[2] < image.shape[0]
    return image if is_last else np.moveaxis(image, 0, -1)


def as_picture(image: Any) -> np.ndarray:
    """Three channels become colours from 0 to 1, and any other number one grey channel."""
    pixels = np.asarray(from_tensor(image))
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise ValueError(
            f"A picture has shape {pixels.shape} and type {pixels.dtype}. Pass numbers of shape "
            "(height, width), with or without channels first or last."
        )
    if pixels.shape[2:] != (3,):
        pixels = channels_last(pixels)
    if pixels.shape[2] != 3:
        return pixels.sum(axis=2, dtype=float)
    low, high = min(0.0, float(pixels.min())), max(1.0, float(pixels.max()))
    return (pixels - low) / (255 if pixels.dtype == np.uint8 else high - low)
