"""Type aliases shared by the whole package."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]

# One score for two classes; one score per class under a softmax.
type Intercept = float | Floats

type Label = Hashable
type Names = Sequence[Label]
type Seed = int | np.random.RandomState | None


class Sparse(Protocol):
    """A SciPy sparse matrix or array."""

    def tocsr(self) -> Any: ...


# X as the user passes it. A data frame of any library counts as array-like.
type Matrix = ArrayLike | Sparse
# An array or a sparse matrix. SciPy ships no type information.
type Numeric = Any
# A scikit-learn estimator. That library ships no type information either.
type Estimator = Any

# The categories of each categorical column, by column index, in the order of their codes.
type ColumnCategories = Mapping[int, Names]
type Kwargs = dict[str, Any]
