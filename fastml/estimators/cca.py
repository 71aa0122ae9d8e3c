"""Canonical correlation analysis with scikit-learn's interface."""

from fastml._data.sources import Batch, BatchReducer, BatchStatistics
from fastml._threading import configure_blas_threads
from fastml.decomposition.pls.canonical import fit_cca
from fastml.decomposition.pls.result import check_component_count
from fastml.decomposition.pls.standardization import standardize_moments
from fastml.estimators._chain import TrainingRows
from fastml.estimators._cross_decomposition import CrossDecompositionEstimator
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import UNWEIGHTED
from fastml.moments import FactoredMoments, compute_factored_moments


@wrap_public_methods
class CCA(CrossDecompositionEstimator):
    """Canonical correlation analysis: the most correlated combinations of X and of y.

    Parameters
    ----------
    n_components : int, default=2
        At most ``min(n, d, t)``. Components beyond the rank of X or y are zero.
    scale : bool, default=True
        Whether to scale the columns of X and y to unit variance.
    max_iter, tol, copy
        Have no effect: the solution is direct, and X is never changed.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    correlations_ : (n_components,) array
        The canonical correlations, in decreasing order.
    x_weights_, x_loadings_, x_rotations_ : (d, n_components) array
    y_weights_, y_loadings_, y_rotations_ : (t, n_components) array
    coef_, x_mean_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As in `PLSRegression`.

    Examples
    --------
    >>> from fastml import CCA
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1], [4, 4]], [[1, 0], [1, 1], [4, 0], [4, 2], [8, 0]]
    >>> CCA(1).fit(X, y).correlations_.round(6)
    array([1.])
    """

    _result_names = (*CrossDecompositionEstimator._result_names, "correlations_")

    __metadata_request__fit = UNWEIGHTED

    def _make_batch_reducer(self) -> BatchReducer:
        return _reduce_batch

    def _fit_rows(self, rows: TrainingRows) -> None:
        summary = compute_factored_moments(rows.Xy, rows.weights)
        self._fit_statistics(rows.template._replace(summary=summary))
        self._keep_summary(rows, summary)

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        d = statistics.column_count
        blocks = standardize_moments(statistics.summary, d, scale=bool(self.scale))
        row_count, t = max(statistics.row_count, int(blocks.row_count)), len(blocks.y.norms)
        check_component_count(self.n_components, row_count, d, t)
        with configure_blas_threads(d + t):
            components, self.correlations_ = fit_cca(blocks, self.n_components)
        self._store_components(components, blocks, statistics)


def _reduce_batch(batch: Batch) -> FactoredMoments:
    """Summarize X followed by y, with the products of all pairs of targets."""
    Xy = batch.X.concatenate_columns(batch.read_targets())
    return compute_factored_moments(Xy, batch.read_weights())
