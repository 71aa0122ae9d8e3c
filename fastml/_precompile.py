"""Ahead-of-time compilation, by running every method on a small data set."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

import fastml
from fastml._data import as_matrix
from fastml._kernels import gather, packing, parallel
from fastml._kernels.cache import find_writable_directory
from fastml._kernels.lasso.gather import column_reader
from fastml._kernels.linear import codes, columns, matvec, scaling
from fastml._kernels.optimize import stochastic
from fastml._matrix import CategoricalMatrix, make_matrix, make_readonly
from fastml.pairwise.sparse_points import MAX_DENSIFIED_COLUMNS
from fastml.regression.families import make_spline_function
from fastml.solvers.effects.levels import MIN_PARTITIONED_ROWS

_READERS = (
    *packing.PACKERS.values(),
    *gather.GATHERERS.values(),
    *scaling.SCALERS.values(),
    columns.column_sum_reader,
    column_reader,
    matvec.matvec_reader,
    stochastic.gather_reader,
)
_METHODS = ("predict", "predict_proba", "predict_log_proba", "transform", "score_samples")


def precompile(
    dtypes: Iterable[DTypeLike] = ("float64", "float32", "int64", "int32", "uint8"),
) -> None:
    """Compile every kernel and store it on disk, so that later processes compile nothing.

    Call it while building a container image. It takes a few minutes, or seconds if the kernels
    are stored already.

    Parameters
    ----------
    dtypes : iterable of dtypes
        The dtypes of the arrays and table columns to be passed, in any layout. "uint8" covers bool.

    Raises
    ------
    OSError
        If there is no directory that the kernels can be written to.

    Examples
    --------
    >>> import fastml
    >>> fastml.precompile()  # doctest: +SKIP
    """
    parts = [as_matrix(np.zeros((1, 1), dtype), "dtypes").parts[0] for dtype in dtypes]
    find_writable_directory()
    for part in parts:
        for reader in _READERS:
            reader(part[0:1].dtype)
    parallel.serve_tasks(np.zeros(1, np.int64), -1)  # which one CPU would never need
    fastml.covariance(np.ones((2**18, 1), np.float32))  # enough for float32 products
    rng = np.random.default_rng(0)
    X, weights = rng.laplace(size=(1100, 6)), rng.uniform(1, 2, 1100)
    y, labels = X[:, 0] + rng.normal(size=len(X)), np.arange(len(X)) % 3
    arguments = X, y, labels, weights
    with warnings.catch_warnings(action="ignore"):  # most of these fits stop before converging
        _run_dense(*arguments)
        _run_dense(*map(_make_readonly, arguments))  # pandas and Polars arrays, another Numba type
        _run_dense(X.astype(np.float32), y.astype(np.float32), labels, weights)
        for table in (X, sparse.csr_array(X * (X > 1)), rng.normal(size=(1100, 300))):
            _run_glms(table, labels, weights)
        _run_wide_lasso(rng)
        for counts in (abs(X), abs(X).astype(np.float32), sparse.csr_array(abs(X))):
            _fit_and_predict(fastml.NMF(2, max_iter=2), counts)
            _fit_and_predict(fastml.NMF(2, solver="mu", beta_loss=1, max_iter=2), counts)
        _run_sparse(sparse.csr_array(X * (abs(X) > 1)), y, labels, weights)
        _run_categorical(X, y, labels)


def _run_glms(X: Any, labels: np.ndarray, weights: np.ndarray) -> None:
    for y in (labels, labels % 2):
        _fit_and_predict(fastml.LogisticRegression(l1_ratio=0.5), X, y, sample_weight=weights)
        _fit_and_predict(fastml.LogisticRegression(), X, y)
    fastml.PoissonRegressor(alpha=0).fit(X, labels, offset=weights).score(X, labels)


def _run_wide_lasso(rng: np.random.Generator) -> None:
    X = rng.normal(size=(40, 2000))
    for table in (X, sparse.csr_array(X * (X > 1))):
        fastml.ElasticNet(0.01, l1_ratio=0.01).fit(table, X[:, 0])
    fastml.lasso_path(X, X[:, :2], alphas=2, eps=0.5)
    fastml.QuantileRegressor(alpha=0).fit(sparse.eye_array(300, format="csr"), X[0, :300])


def _make_readonly(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)


def _fit_and_predict(model: Any, X: Any, y: Any = None, **options: Any) -> None:
    model.fit(X, y, **options)
    for method in _METHODS:
        if hasattr(model, method):
            getattr(model, method)(X[:5])


def _run_dense(X: np.ndarray, y: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    for model in _make_regressors():
        _fit_and_predict(model, X, y, sample_weight=weights)
    for model in _make_transformers():
        _fit_and_predict(model, X)
    _fit_and_predict(fastml.PCA(2, missing="em"), np.where(X > 2, np.nan, X))
    _fit_and_predict(fastml.LinearDiscriminantAnalysis(), X, labels, sample_weight=weights)
    _fit_and_predict(fastml.NonlinearRegression(lambda x, a: np.exp(a * x[:, 0]), [0.1]), X, y)
    fastml.curve_fit(lambda x, a: x * float(a), X[:, 0], y)  # cannot be traced
    powers = np.vander(np.tile(y, 50) + 20, 6)  # refined, and in several tasks
    _fit_and_predict(fastml.LinearRegression(), powers, np.tile(y, 50))
    least_squares = fastml.LinearRegression().fit(X, y)
    least_squares.predict_interval(X)
    least_squares.summary(X, y, cov_type="cluster", groups=labels)
    least_squares.summary(X, y, cov_type="HAC", maxlags=1)
    fastml.PLSRegression().fit(X[:20], y[:20])  # the dual form
    for target in (y, y.astype(np.float64)):
        fastml.loss_gradient(X, target, X[0])
    fastml.trustworthiness(X, X)
    fastml.kneighbors_graph(X[:, :2], 3)  # the k-d tree
    fastml.UMAP(output_metric="haversine", n_epochs=1).fit(X).inverse_transform(X[:1, :2])
    fastml.gram(X)
    fastml.make_pipeline(fastml.StandardScaler(), fastml.Ridge()).fit(X, y)
    fastml.scatter(X.astype(np.float16), labels, sample_weight=weights)  # converted in blocks
    make_spline_function(np.arange(4.0)[None], 1, 1)(X[:, :1])
    for table in (X, X.reshape(11, -1)):
        fastml.f_classif(table, labels[: len(table)])
        fastml.f_regression(table, y[: len(table)])


def _run_sparse(X: Any, y: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
    for model in _make_regressors():
        if model.__sklearn_tags__().input_tags.sparse:
            _fit_and_predict(model, X, y, sample_weight=weights)
    for model in (fastml.KMeans(3), fastml.KernelPCA(2, kernel="rbf"), fastml.PCA(2)):
        _fit_and_predict(model, X)
    _fit_and_predict(fastml.StandardScaler(with_mean=False), X)
    one_hot = sparse.eye_array(200, format="csr")[np.arange(len(y)) % 200]
    _fit_and_predict(fastml.Ridge(), sparse.hstack([one_hot, 1e9 + y[:, None]], "csr"), y)
    _fit_and_predict(fastml.LinearRegression(), one_hot, one_hot @ np.arange(200.0))
    fastml.f_classif(one_hot, labels)
    diagonal = sparse.diags_array(1 / np.arange(1, 3000), format="csr")
    for component_count in (2, 20):  # each block size of Lanczos
        _fit_and_predict(fastml.TruncatedSVD(component_count), diagonal)
    fastml.TruncatedSVD(1).fit(sparse.csr_array(([1.0, 2.0], [1, 0], [0, 2]), (1, 3)))  # unsorted
    large = as_matrix(sparse.csr_array(np.ones((1024, 2048))), sparse=True)  # takes two passes
    large.center_columns(None, center=False).make_block_operator(by_rows=False)(np.ones((2048, 8)))
    wide = sparse.eye_array(20, MAX_DENSIFIED_COLUMNS + 1, format="csr")
    _fit_and_predict(fastml.KernelPCA(2, kernel="rbf"), wide)
    dependent = sparse.csr_array(np.vander(y + 20, 6))
    _fit_and_predict(fastml.LinearRegression(), dependent, y)
    fastml.f_classif(X, labels)
    fastml.f_regression(X, y)
    for loss in ("squared_error", "huber"):
        fastml.loss_gradient(X, y, np.ones(X.shape[1]), loss=loss)


def _run_categorical(X: np.ndarray, y: np.ndarray, labels: np.ndarray) -> None:
    table = make_matrix([X, CategoricalMatrix(labels, 3)])
    for model in (fastml.Ridge(1e-3), fastml.GradientDescentRegressor(loss="huber", max_iter=2)):
        model.fit(table, y).predict(table)
    fastml.Ridge(categorical_features=[0]).fit(labels[:, None], y)
    chain = np.arange(len(y)) // 2 + np.arange(2)[:, None] * (np.arange(len(y)) % 2)
    absorbing = fastml.LinearRegression(absorb=[0, 1])  # poorly connected, so it is preconditioned
    absorbing.fit(np.column_stack([*chain, X]), y)
    rows = np.arange(MIN_PARTITIONED_ROWS)  # of which the first is a singleton
    panel = np.column_stack([np.sqrt(rows).astype(int), rows % 701, rows % 2, np.sin(rows)])
    absorbing.set_params(absorb=[0, 1, 2]).fit(panel, rows)
    absorbing.summary(panel, rows, cov_type="cluster", groups=panel[:, 0])
    state = codes.make_hash_table(), np.empty(1, np.int64), 0, np.empty(0, np.int32)
    codes.encode_string_views(make_readonly(None, np.uint64), *state)  # without importing Arrow
    offsets, data = make_readonly(None, np.int64), make_readonly(None, np.uint8)
    codes.encode_offset_strings(offsets, data, *state)


def _make_regressors() -> Iterator[Any]:
    yield fastml.LinearRegression()
    yield fastml.RidgeCV()
    yield fastml.LassoCV(alphas=3)
    yield fastml.HuberRegressor()
    yield fastml.QuantileRegressor(alpha=0.01)
    yield fastml.PLSRegression()
    yield fastml.PolynomialRegression()
    yield fastml.SGDRegressor(eta0=0.001, max_iter=2)
    yield fastml.SGDRegressor(loss="epsilon_insensitive", max_iter=5)
    yield fastml.GradientDescentRegressor(0.001, batch_size=32, max_iter=2)


def _make_transformers() -> Iterator[Any]:
    yield fastml.StandardScaler()
    yield fastml.PCA(2)
    yield fastml.FactorAnalysis(2)
    yield fastml.FastICA(2, max_iter=2, random_state=0)
    yield fastml.KMeans(3, max_iter=9, random_state=0)
    yield fastml.KernelPCA(2, kernel="rbf")
    yield fastml.ClassicalMDS(metric="nan_euclidean")
    yield fastml.MDS(max_iter=2)
    yield fastml.MDS(max_iter=2, metric_mds=False)
    yield fastml.Isomap()
    yield fastml.Isomap(n_landmarks=20, random_state=0)
    yield fastml.LocallyLinearEmbedding()
    yield fastml.LocallyLinearEmbedding(n_neighbors=8, method="ltsa")
    yield fastml.SpectralEmbedding(n_neighbors=10)
    yield fastml.UMAP(n_epochs=3, random_state=0, neighbors="approximate", densmap=True)
    for n_components in (1, 2, 3):
        yield fastml.TSNE(n_components, perplexity=5.0, max_iter=250)
