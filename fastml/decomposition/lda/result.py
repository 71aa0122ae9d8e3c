"""A fitted LDA, as projection and as classifier."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fastml._data import MatrixLike
from fastml._matrix import DesignMatrix
from fastml._serialization import Versioned
from fastml.decomposition.coordinates import compute_coordinates, validate_column_count
from fastml.decomposition.lda.posterior import compute_probabilities, predict_labels

_MAX_BLOCK_SCORES = 2**21  # limits the memory of `predict`


@dataclass(frozen=True)
class LDAResult(Versioned):
    """Discriminant axes, and the Gaussian classifier that they define. Arrays are float64.

    Attributes
    ----------
    classes, priors : ndarray of shape (K,)
    means : ndarray of shape (K, d)
    centre, centre_remainder : ndarray of shape (d,)
        The prior-weighted mean of the class means, and its rounding error.
    scalings : ndarray of shape (d, min(K - 1, d))
        The axes w, by decreasing eigenvalue λ, scaled to unit within-class variance. An axis
        with λ = 0 is 0.
    eigenvalues : ndarray of shape (min(K - 1, d),)
        The between-class variance along each axis.
    n_components : int
        Number of axes that `transform` uses.
    coef : ndarray of shape (K, d), or (1, d) for two classes
    level : ndarray of shape (K,), or (1,)
        The decision function is ``(X - centre) @ coef.T + level``.
    intercept : ndarray, shaped like `level`
        The decision function at X = 0.
    covariance : ndarray of shape (d, d) or None
        The within-class covariance of the model, if it was formed.
    """

    classes: np.ndarray
    priors: np.ndarray
    means: np.ndarray
    centre: np.ndarray
    centre_remainder: np.ndarray
    scalings: np.ndarray
    eigenvalues: np.ndarray
    n_components: int
    coef: np.ndarray
    level: np.ndarray
    intercept: np.ndarray
    covariance: np.ndarray | None

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """Fraction of the between-class variance along each selected axis."""
        return self.eigenvalues[: self.n_components] / (self.eigenvalues.sum() or 1.0)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of X on the leading axes."""
        X = validate_column_count(X, len(self.centre))
        axes = self.scalings[:, : self.n_components]
        return compute_coordinates(X, axes, self.centre, self.centre_remainder)

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return log-posteriors up to a constant per row; for two classes, the log-odds."""
        X = validate_column_count(X, len(self.centre))
        scores = self._compute_scores(X, X.dtype)
        return scores[:, 0] if len(self.coef) == 1 else scores

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the most probable class of each row."""
        X = validate_column_count(X, len(self.centre))
        return X.map_rows(
            lambda block, _: predict_labels(self._compute_scores(block), self.classes),
            len(self.coef),
            max_host_values=_MAX_BLOCK_SCORES,
        )

    def predict_proba(self, X: MatrixLike, *, log: bool = False) -> np.ndarray:
        """Return the posterior probability of each class, or its logarithm."""
        X = validate_column_count(X, len(self.centre))
        return X.map_rows(
            lambda block, _: compute_probabilities(self._compute_scores(block), X.dtype, log=log),
            len(self.classes),
        )

    def _compute_scores(self, X: DesignMatrix, dtype: DTypeLike = np.float64) -> np.ndarray:
        is_possible = np.isfinite(self.level)  # a prior of 0 has an infinite logarithm
        offset = np.where(is_possible, self.level, 0.0)
        scores = X.compute_product(self.coef.T, shift=self.centre, offset=offset, dtype=dtype)
        for index in (~is_possible).nonzero()[0].tolist():
            scores[:, index] = self.level.item(index)
        return scores
