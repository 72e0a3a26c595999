"""Type aliases for arrays. They are for annotations only: `isinstance` does not accept them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

type ArrayInput = ArrayLike | Tensor  # an argument of a public function: an array, a nested list or a tensor
type ArrayOrTensor = np.ndarray | Tensor  # a result, which is a tensor if an input was

type NumericArray = np.ndarray  # of any boolean, integer or floating-point dtype
type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type BoolArray = NDArray[np.bool_]
