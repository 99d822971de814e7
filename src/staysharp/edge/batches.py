"""Checking the caller's array, and normalizing it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from staysharp.errors import InputError
from staysharp.runtimes import Floats


def checked(images: Any, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """A view of it as batch × channels × height × width, or an error that names the cause."""
    if not isinstance(images, np.ndarray):
        raise InputError(f"The batch must be a NumPy array of images, not a {type(images).__name__}.")
    if images.dtype != np.uint8 and images.dtype.kind != "f":
        raise InputError(f"The batch is {images.dtype}. Pass uint8 pixels, or floats that are normalized.")
    (height, width), channels, shape = preprocessing["size"], len(preprocessing["mean"]), images.shape
    first, last, pixels = (channels, height, width), (height, width, channels), images.dtype == np.uint8
    if pixels and shape[1:] == last:
        return images.transpose(0, 3, 1, 2)
    if shape[1:] == first:
        return images
    if shape in (first, last):
        advice = "For one image, pass image[None]."
    elif shape[1:] == last:
        advice = "Pass normalized images as images.transpose(0, 3, 1, 2), or pass uint8 pixels."
    elif images.ndim == 4 and (height, width) not in (shape[1:3], shape[2:]):
        advice = "Resize the images as the folder's README says."
    else:
        advice = f"The model takes {'grey' if channels == 1 else 'RGB'} images."
    wanted = " × ".join(map(str, last if pixels else first))
    raise InputError(f"The batch has shape {shape}, not batch × {wanted}. {advice}")


def normalized(images: np.ndarray, preprocessing: Mapping[str, Any]) -> Floats:
    """A copy. Floats are taken to be normalized already."""
    values = images.astype(np.float32, order="C")
    if images.dtype == np.uint8:
        values /= 255
        values -= np.array(preprocessing["mean"], np.float32)[:, None, None]
        values /= np.array(preprocessing["std"], np.float32)[:, None, None]
    return values
