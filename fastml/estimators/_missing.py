"""The parameter `missing` of the models that can fit the observed values by their likelihood."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import get_input_type
from fastml._data.sources import BatchReducer
from fastml._errors import make_device_error
from fastml._matrix import DesignMatrix
from fastml._matrix.arrays import compute_mean
from fastml.estimators._base import Constraints, accept_options
from fastml.estimators._streaming import StreamingMixin
from fastml.moments.factoring import reduce_unlabeled_batch

_NAN_MESSAGE = "Input X contains NaN"
_ADVICE = ' Set missing="em" to use the observed values, with all rows in memory.'


class MissingValuesMixin(StreamingMixin):
    """A method first assumes that X is complete, and `_dispatch_missing` handles a NaN.

    Complete data thus gives the result of the default, with no extra pass to search for NaN.
    """

    missing: str = "raise"
    _constraints: ClassVar[Constraints] = {"missing": accept_options("raise", "em")}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_missing()
        return tags

    def _allows_missing(self) -> bool:
        return isinstance(self.missing, str) and self.missing == "em"

    def _get_streaming_error(self) -> str | None:
        return 'missing="em" needs every row in memory.' if self._allows_missing() else None

    def _read_matrix(self, X: MatrixLike, *, is_whole: bool = True) -> DesignMatrix:
        try:
            return super()._read_matrix(X, is_whole=is_whole)
        except ValueError as error:
            if issparse(X) and str(error).startswith(_NAN_MESSAGE):
                raise ValueError(f'{error} missing="em" needs a dense X: X.toarray().') from None
            if not (isinstance(X, np.ma.MaskedArray) and X.dtype.kind in "biuf"):
                raise
            if not self._allows_missing():
                raise ValueError(f"{error}{_ADVICE * np.ma.is_masked(X)}") from None
            dtype = X.dtype if X.dtype.kind == "f" else np.float64
            return super()._read_matrix(np.ma.filled(X.astype(dtype), np.nan), is_whole=is_whole)

    def _dispatch_missing[**Parameters, Result](
        self,
        X: MatrixLike,
        complete: Callable[Parameters, Result],
        incomplete: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Call `complete`, or `incomplete` if that reports a NaN in X that `missing` allows."""
        try:
            return complete(*args, **kwargs)
        except ValueError as error:
            if not str(error).startswith(_NAN_MESSAGE):
                raise
            if not self._allows_missing():
                raise ValueError(f"{error}{_ADVICE}") from None
            if get_input_type(X):
                raise make_device_error() from error
        return incomplete(*args, **kwargs)

    def score(self, X: MatrixLike, y: ArrayLike | None = None) -> float:
        """Return the mean log-likelihood of the rows."""
        return compute_mean(self.score_samples(X))

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_unlabeled_batch
