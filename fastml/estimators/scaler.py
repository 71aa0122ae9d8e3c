"""StandardScaler."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike
from fastml._data.aliases import SparseArray
from fastml._data.inputs import check_shape, require_weight
from fastml._data.sources import Batch, BatchReducer, BatchStatistics, reduce_batch
from fastml._data.sparse import is_sparse, read_sparse
from fastml._linalg.eigen_refinement import add_compensated
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix import DesignMatrix
from fastml._matrix.passes.scaling import scale_columns
from fastml.estimators._base import Constraints, check_flag
from fastml.estimators._callbacks import FitCallbackMixin
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._steps import AffineStep
from fastml.estimators._streaming import StreamingTransformer, filter_ignored_target
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.moments.affine import AffineMap
from fastml.moments.column_summary import extract_column_summary, reduce_batch_by_column

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_CONSTANT_DEVIATION = 16  # in machine epsilons of the mean


@dataclass(frozen=True)
class ScalerState:
    """The fitted `mean`, its rounding error, and the deviation under which the output is zero.

    `tolerance` is positive only for the columns that are constant up to rounding.
    """

    mean: np.ndarray
    mean_remainder: np.ndarray
    tolerance: np.ndarray


@wrap_public_methods
class StandardScaler(
    DtypePreservingMixin, OneToOneFeatureMixin, StreamingTransformer, AffineStep, FitCallbackMixin
):
    """Standardize each column to zero mean and unit variance, from one pass over X.

    NaN is a missing value: `fit` ignores it and `transform` keeps it.

    Parameters
    ----------
    copy : bool, default=True
        If False, a writable float32 or float64 array is transformed in place.
    with_mean : bool, default=True
        Whether to subtract the mean. It must be False for a sparse X.
    with_std : bool, default=True
        Whether to divide by the standard deviation.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    mean_ : (d,) array or None
        None if `with_mean` and `with_std` are both False.
    var_, scale_ : (d,) array or None
        The variance with ``ddof=0`` and its square root; None if `with_std` is False.
        `scale_` is 1 for a column that is constant up to rounding.
    n_samples_seen_ : number or (d,) array
        The number or total weight of the values other than NaN; an array if the columns differ.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import StandardScaler
    >>> StandardScaler().fit_transform([[1e15 + 1, 7], [1e15 + 2, 7]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """

    _result_names = ("mean_", "var_", "scale_", "n_samples_seen_")
    _state: ScalerState | None = None
    _accepts_device = True
    _constraints: ClassVar[Constraints] = dict.fromkeys(
        ("copy", "with_mean", "with_std"), check_flag
    )

    def __init__(
        self,
        *,
        copy: bool = True,
        with_mean: bool = True,
        with_std: bool = True,
        verbose: bool = False,
    ) -> None:
        self.copy = copy
        self.with_mean = with_mean
        self.with_std = with_std
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Compute the weighted mean and standard deviation of each column; y is ignored."""
        return self._run_with_callbacks(self._fit_rows, X, y, sample_weight)

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those seen so far. Any batching gives the model that one `fit` would."""
        return self._run_with_callbacks(super().partial_fit, X, y, sample_weight)

    def _fit_rows(
        self, X: MatrixLike, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> Self:
        if not self._fit_source(X, filter_ignored_target(y), sample_weight):
            batch = Batch(self._read_matrix(X, is_whole=False), None, sample_weight, table=X)
            if sample_weight is not None:
                require_weight(np.any(batch.read_weights()))
            self._solve_statistics(reduce_batch(batch, reduce_batch_by_column))
        return self

    def _read_matrix(self, X: MatrixLike, *, is_whole: bool = True) -> DesignMatrix:
        if not is_sparse(X):
            return super()._read_matrix(X, is_whole=is_whole)
        if self.with_mean:
            raise ValueError(
                "Cannot center sparse matrices: pass `with_mean=False` instead, or a dense X."
            )
        check_shape(np.shape(X), "X", False)
        return read_sparse(X, "X", allow_nan=True)

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_batch_by_column

    def _fit_moments(self, statistics: BatchStatistics) -> None:
        super()._fit_moments(
            statistics._replace(summary=extract_column_summary(statistics.summary))
        )

    @np.errstate(over="ignore")
    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        summary = statistics.summary
        weights, has_moments = summary.weights, self.with_mean or self.with_std
        mean, remainder = add_compensated(summary.origin, summary.offset)
        mean, std = mean + (missing := np.where(weights > 0, 0.0, np.nan)), summary.std + missing
        is_constant = ~find_varying_columns(summary.eps, mean, std) & (weights > 0)
        tolerance = np.maximum(_MAX_CONSTANT_DEVIATION * summary.eps * abs(mean), 5e-324)
        self._state = ScalerState(mean, remainder, np.where(is_constant, tolerance, 0.0))
        self.mean_ = mean.copy() if has_moments else None
        self.var_ = std * std if self.with_std else None
        self.scale_ = np.where(is_constant, 1.0, std) if self.with_std else None
        # These are scikit-learn's dtypes.
        counts = weights.astype(np.float64 if has_moments or (weights % 1).any() else np.int64)
        self.n_samples_seen_ = counts if np.count_nonzero(counts != counts[0]) else counts[0]
        self._store_features(statistics.make_empty_matrix())

    def _get_parameters(self, column_count: int) -> np.ndarray:
        """Return the rows shift, remainder, tolerance and scale, with the user's modifications."""
        parameters = np.zeros((4, column_count))
        parameters[3] = self.scale_ if self.with_std else 1.0
        if self.with_mean:
            parameters[0] = self.mean_
            if state := self._state:
                is_unchanged = parameters[0] == state.mean
                parameters[1:3] = np.where(is_unchanged, [state.mean_remainder, state.tolerance], 0)
        return parameters

    def _get_affine_map(self) -> AffineMap:
        shift, remainder, tolerance, scale = self._get_parameters(self.n_features_in_)
        return AffineMap(shift, 1 / scale, -remainder / scale, tolerance > 0)

    def transform(self, X: MatrixLike, copy: bool | None = None) -> np.ndarray:
        """Return ``(X - mean_) / scale_``. `copy` overrides the parameter of that name."""
        matrix = self._read_query_matrix(X)
        parameters = self._get_parameters(matrix.column_count)
        if is_sparse(X):
            return self._scale_entries(X, matrix, np.divide, parameters[3], copy)
        identity = np.ones(matrix.column_count), np.zeros(matrix.column_count)
        return scale_columns(matrix, np.array([*parameters, *identity]), self._get_output(X, copy))

    def inverse_transform(self, X: MatrixLike, copy: bool | None = None) -> np.ndarray:
        """Return ``X * scale_ + mean_``. `copy` overrides the parameter of that name."""
        self._require_fitted()
        if self.with_mean and is_sparse(X):
            raise ValueError(
                "Cannot uncenter sparse matrices: pass `with_mean=False` instead, or a dense X."
            )
        matrix = self._read_matrix(X, is_whole=False)
        if (d := matrix.column_count) != getattr(self, "n_features_in_", d):
            raise ValueError(f"X has {d} columns, but {self.n_features_in_} are expected.")
        shift, _, _, scale = self._get_parameters(d)
        if is_sparse(X):
            return self._scale_entries(X, matrix, np.multiply, scale, copy)
        parameters = np.array([*np.zeros((3, d)), np.ones(d), scale, shift])
        return scale_columns(matrix, parameters, self._get_output(X, copy))

    def _get_output(self, X: MatrixLike, copy: bool | None) -> np.ndarray | None:
        """Return X if it is to be overwritten, or else None."""
        if (self.copy if copy is None else copy) or not isinstance(X, np.ndarray):
            return None
        return X if X.dtype in (np.float32, np.float64) and X.flags.behaved else None

    def _scale_entries(
        self,
        X: SparseArray,
        matrix: DesignMatrix,
        ufunc: np.ufunc,
        scale: np.ndarray,
        copy: bool | None,
    ) -> "csr_array":
        """Return `ufunc` of a sparse X and `scale`, as a CSR array or matrix like X."""
        is_in_place = X.format == "csr" and self._get_output(X.data, copy) is not None
        result = X if is_in_place else X.astype(matrix.dtype, copy=X.format == "csr").tocsr()
        ufunc(result.data, scale.take(result.indices), out=result.data)
        return result

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = not self.with_mean
        return tags
