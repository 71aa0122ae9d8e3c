"""The output conventions that several transformers share."""

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._data.aliases import MatrixLike
from fastml.decomposition.coordinates import validate_column_count
from fastml.estimators._base import Estimator


class DtypePreservingMixin:
    """Declares that float32 input gives float32 output. It must precede `TransformerMixin`."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class ComponentsMixin(DtypePreservingMixin, ClassNamePrefixFeaturesOutMixin):
    """A transformer that approximates X by the product of its output and `components_`."""

    components_: np.ndarray

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return ``X @ components_``."""
        self._require_fitted()
        matrix = validate_column_count(X, len(self.components_))
        return matrix.compute_product(self.components_, dtype=matrix.dtype)


class EmbeddingEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator whose `fit` sets `embedding_` from distances, by its `metric` if it has one."""

    embedding_: np.ndarray
    _rejects_negative_distances = False

    def fit_transform(self, X: MatrixLike, y: object = None) -> np.ndarray:
        """Embed X, and return its coordinates."""
        return self.fit(X).embedding_.copy()

    def __sklearn_tags__(self) -> Tags:
        tags, metric = super().__sklearn_tags__(), getattr(self, "metric", None)
        tags.input_tags.pairwise = metric == "precomputed"
        tags.input_tags.positive_only = metric == "precomputed" and self._rejects_negative_distances
        tags.input_tags.allow_nan = metric == "nan_euclidean"
        return tags
