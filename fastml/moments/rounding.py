"""Conversion of a Gram factor to a matrix whose dtype records the data's rounding error."""

import numpy as np

from fastml._linalg.rounding import (
    ARITHMETIC_ERROR,
    compute_relative_rounding,
    find_varying_columns,
)
from fastml._matrix import DenseMatrix, compute_row_norms, make_dtype_with_epsilon


def convert_factor_to_matrix(
    factor: np.ndarray, eps: np.ndarray, mean: np.ndarray, weight: float
) -> DenseMatrix:
    """Return the Gram `factor` of centered columns as a matrix, for the methods for wide data.

    Columns that are constant up to rounding become zero. The dtype gives the others their median
    relative error, since `factor` shows neither their stored dtype nor their `mean`.
    """
    std = compute_row_norms(factor.T) / np.sqrt(weight)
    is_varying = find_varying_columns(eps, mean, std)
    errors = (
        compute_relative_rounding(eps[is_varying], mean[is_varying], std[is_varying])
        / ARITHMETIC_ERROR
    )
    dtype = make_dtype_with_epsilon(float(np.median(errors if len(errors) else eps)))
    return DenseMatrix([(factor * is_varying).view(dtype)])
