"""Conversion of arrays that support DLPack, which may be on a GPU or another device."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from basescore._typing import Array, Matrix


class DeviceClassifierMixin(ClassifierMixin):
    """A `ClassifierMixin` whose `score` takes labels and weights on any device."""

    def score(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict(X)` on the labels `y`, weighted by `sample_weight`."""
        return float(super().score(X, to_host(y), to_host(sample_weight)))


def is_dlpack_array(values: object) -> bool:
    """Return True if `values` is an array of a library other than NumPy that supports DLPack."""
    if isinstance(values, np.ndarray):
        return False
    # An Arrow array has `__dlpack__` but no shape, and cannot export strings or nulls with it.
    return hasattr(values, "__dlpack__") and hasattr(values, "shape")


def is_cuda_array(values: object) -> bool:
    """Return True if `values` is a DLPack array in CUDA memory."""
    return is_dlpack_array(values) and hasattr(values, "__cuda_array_interface__")


def to_host(values: Any) -> Any:
    """Return a DLPack array as a NumPy array, copied if necessary, and anything else unchanged."""
    if not is_dlpack_array(values):
        return values
    try:
        return np.from_dlpack(values, device="cpu")
    except (BufferError, TypeError) as error:
        # Before DLPack 1.0, `__dlpack__` takes no target device, but `__array__` may still work.
        return _convert_without_dlpack(values, error)


def _convert_without_dlpack(values: Any, dlpack_error: Exception) -> Array:
    """Return `np.asarray(values)`. Raise TypeError, which reports `dlpack_error`, if that fails."""
    try:
        return np.asarray(values)
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            f"An array of type {type(values).__name__} cannot be copied to the host with DLPack "
            f"({dlpack_error}). Upgrade its library, or convert it to a NumPy array."
        ) from error


def to_booster_array(X: Any, cuda_ordinal: int | None) -> Any:
    """Return a CuPy view of `X` if it is on the GPU `cuda_ordinal`, and otherwise `to_host(X)`."""
    if cuda_ordinal is None or not is_cuda_array(X):
        return to_host(X)
    _, ordinal = X.__dlpack_device__()
    is_nonempty_matrix = len(X.shape) == 2 and 0 not in X.shape
    # XGBoost imports CuPy for a CUDA array of any library:
    # https://github.com/dmlc/xgboost/blob/master/python-package/xgboost/data.py
    has_cupy = find_spec("cupy") is not None
    stays_on_device = ordinal == cuda_ordinal and is_nonempty_matrix and has_cupy
    if not stays_on_device:
        return to_host(X)
    cupy = import_module("cupy")
    return X if isinstance(X, cupy.ndarray) else cupy.from_dlpack(X)


def take_cuda_rows(X: Any, rows: Array | slice) -> Any:
    """Return `rows` of the CuPy array `X`, on the same GPU."""
    # CuPy allocates on the current device, which need not be that of `X`.
    with X.device:
        return X[rows]


def replace_cuda_missing(X: Any, missing: float) -> Any:
    """Return a float32 copy of the CuPy array `X`, on the same GPU, with NaN for `missing`."""
    with X.device:
        numbers = X.astype(np.float32)
        numbers[numbers == np.float32(missing)] = np.nan
    return numbers
