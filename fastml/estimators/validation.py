"""Cross-validation of affine estimators and pipelines from one summary of each fold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import KFold, check_cv
from sklearn.model_selection import cross_val_score as sklearn_cross_val_score
from sklearn.model_selection import cross_validate as sklearn_cross_validate
from sklearn.utils import check_random_state

from fastml._data import ArrayLike, MatrixLike, require_memory
from fastml._data.input_types import get_input_type
from fastml._data.sources import BatchStatistics
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.estimators._chain import FALLBACK_ERRORS, TrainingRows
from fastml.estimators._scoring import Scoring
from fastml.estimators._steps import RegressionStep
from fastml.estimators.pipeline import extract_target, make_chain
from fastml.moments import FactoredMoments
from fastml.moments.affine import AffineMap, compute_residual_squares
from fastml.moments.fold_scores import METRICS, compute_fold_score
from fastml.moments.folds import Folds, Split, pair_folds

type Arguments = dict[str, Any]

_MAX_SPLIT_INDICES = 2**25  # the splits are stored, so that scikit-learn can be given the same ones
_FLAGS = ("return_train_score", "return_estimator", "return_indices")


def cross_validate(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    scoring: Scoring | Sequence[str] | Mapping[str, Scoring] = None,
    cv: object = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Arguments | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: float | str = np.nan,
) -> Arguments:
    """Return the scores and times of `estimator` in each split, as scikit-learn's function does.

    A least-squares or PLS model, alone or after `StandardScaler` and `PCA` steps, is fitted and
    scored from one summary of each fold if the scorers are among "r2", "neg_mean_squared_error" and
    "neg_root_mean_squared_error". Any other call runs scikit-learn's function.

    Parameters
    ----------
    estimator : estimator or pipeline
    X : (n, d) array or table
    y : array, or the name of a column of X
    scoring : str, callable, list, tuple or dict, optional
    cv : int, splitter or iterable of splits, default=5
    groups, n_jobs, verbose, params, pre_dispatch, error_score
        As in scikit-learn.
    return_train_score, return_estimator, return_indices : bool, default=False

    Returns
    -------
    dict
        "fit_time", "score_time", "test_score" (or "test_" and each scorer's name), and the
        requested entries.

    Examples
    --------
    >>> from fastml import LinearRegression, cross_validate
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 1, 2, 4, 5, 6]
    >>> scoring = ["r2", "neg_mean_squared_error"]
    >>> results = cross_validate(LinearRegression(), X, y, cv=2, scoring=scoring)
    >>> results["test_r2"].round(6), results["test_neg_mean_squared_error"].round(6)
    (array([-0.5, -0.5]), array([-1., -1.]))
    """
    X, y = extract_target(estimator, X, y)
    arguments = dict(locals())
    return _validate_from_moments(arguments) or sklearn_cross_validate(**arguments)


def cross_val_score(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    scoring: Scoring | Sequence[str] | Mapping[str, Scoring] = None,
    cv: object = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Arguments | None = None,
    pre_dispatch: int | str | None = "2*n_jobs",
    error_score: float | str = np.nan,
) -> np.ndarray:
    """Return the "test_score" of `cross_validate`, for a single scorer.

    Parameters
    ----------
    estimator, X, y, groups, scoring, cv, n_jobs, verbose, params, pre_dispatch, error_score
        As in `cross_validate`.

    Returns
    -------
    ndarray of shape (n_splits,)

    Examples
    --------
    >>> from fastml import LinearRegression, cross_val_score
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 1, 2, 4, 5, 6]
    >>> cross_val_score(LinearRegression(), X, y, cv=2).round(6)
    array([-0.5, -0.5])
    """
    X, y = extract_target(estimator, X, y)
    arguments = dict(locals())
    if isinstance(scoring, str | None) and (results := _validate_from_moments(arguments)):
        return results["test_score"]
    return sklearn_cross_val_score(**arguments)


def _validate_from_moments(arguments: Arguments) -> Arguments | None:
    """Return the results, or None if scikit-learn must compute them.

    A splitter may be random or usable once, so its splits replace ``arguments["cv"]``.
    """
    X, y, groups = arguments["X"], arguments["y"], arguments["groups"]
    try:
        if not ((metrics := _read_metrics(arguments["scoring"])) and _is_supported(arguments)):
            return None
        chain = make_chain(arguments["estimator"], arguments["params"] or {})
        if not (
            chain
            and isinstance(chain.steps[-1], RegressionStep)
            and (rows := chain.read_rows(X, y))
        ):
            return None
        splitter = arguments["cv"] = check_cv(arguments["cv"], y)
        (n, d), split_count = rows.Xy.shape, splitter.get_n_splits(X, y, groups)
        require_memory(96 * split_count * d * d, "summarizing the folds", "use fewer folds")
    except FALLBACK_ERRORS:
        return None
    is_k_fold = type(splitter) is KFold and split_count <= n
    needs_indices = not is_k_fold or groups is not None or arguments.get("return_indices")
    if needs_indices:
        if split_count * n > max(_MAX_SPLIT_INDICES, n * d):
            return None
        arguments["cv"] = splits = list(splitter.split(X, y, groups=groups))
    with suppress(*FALLBACK_ERRORS):
        if needs_indices:
            folds = Folds.from_splits(n, splits)
        elif splitter.shuffle:
            # The folds of `KFold.split`, whose training indices take as long as the pass over X.
            order = check_random_state(splitter.random_state).permutation(n)
            folds = Folds(n, [list(map(np.sort, np.array_split(order, split_count)))])
            arguments["cv"] = iter(folds)
        else:
            folds = Folds.make_contiguous(n, split_count)
        return _evaluate_folds(arguments, rows, folds, metrics)
    return None


def _read_metrics(scoring: Scoring | Sequence[str] | Mapping[str, Scoring]) -> dict[str, str]:
    """Return the metric of each result name; nothing if a scorer needs the rows or is invalid."""
    if isinstance(scoring, str | None):
        metrics = {"score": "r2" if scoring is None else scoring}
    elif isinstance(scoring, list | tuple) and len(set(scoring)) == len(scoring):
        metrics = {name: name for name in scoring}
    else:
        metrics = scoring if isinstance(scoring, dict) else {}
    is_supported = all(isinstance(key, str) and value in METRICS for key, value in metrics.items())
    return metrics if is_supported else {}


def _is_supported(arguments: Arguments) -> bool:
    """Return True if the options are valid, and need neither joblib's output nor routing."""
    X, n_jobs, error_score = arguments["X"], arguments["n_jobs"], arguments["error_score"]
    has_metadata = arguments["params"] or arguments["groups"] is not None
    return (
        not (get_input_type(X) or arguments["verbose"] != 0)
        and not (has_metadata and get_config()["enable_metadata_routing"])
        and (n_jobs is None or (isinstance(n_jobs, int) and n_jobs != 0))
        and (isinstance(error_score, Real) or error_score == "raise")
        and arguments["pre_dispatch"] == "2*n_jobs"
        and isinstance(arguments["params"], dict | None)
        and all(isinstance(arguments.get(name, False), bool) for name in _FLAGS)
    )


def _summarize_splits(
    rows: TrainingRows, folds: Folds
) -> Iterator[tuple[BatchStatistics, BatchStatistics]]:
    """Yield the training and validation statistics of each split. Scores are never weighted."""
    keys = {False, rows.weights is not None}
    for entry in folds.rounds:
        if isinstance(entry, Split):
            yield rows.summarize_rows(keys, entry.train), rows.summarize_rows({False}, entry.test)
            continue
        tests = [rows.summarize_rows(keys, fold) for fold in entry]
        for (summary, _), test in zip(pair_folds([t.summary for t in tests]), tests, strict=True):
            yield test._replace(summary=summary, row_count=folds.row_count - test.row_count), test


def _evaluate_folds(
    arguments: Arguments, rows: TrainingRows, folds: Folds, metrics: dict[str, str]
) -> Arguments:
    start = perf_counter()
    splits = list(_summarize_splits(rows, folds))
    pass_time = (perf_counter() - start) / len(splits)
    subsets = ("test", "train") if arguments.get("return_train_score") else ("test",)
    models: list[Any] = []
    fit_times, score_times, scores = [], [], []
    # Cloning takes as long as fitting, so a model is reused unless its state is returned or read.
    is_warm = any(
        value and name.endswith("warm_start")
        for name, value in arguments["estimator"].get_params().items()
        if isinstance(value, bool | np.bool)
    )
    for index, (train, test) in enumerate(splits):
        start = perf_counter()
        if not models or is_warm or arguments.get("return_estimator"):
            models.append(clone(arguments["estimator"]))
            chain = make_chain(models[-1], arguments["params"] or {})
        assert chain is not None
        chain.fit_statistics(train)
        if arguments.get("return_estimator"):
            chain.store_row_results(rows.select_rows(folds.get_train_rows(index)))
        fit_times.append(pass_time + (fit_stop := perf_counter()) - start)
        affine_map = chain.compose_maps()
        moments = {"test": test.summary.parts[0], "train": train.summary.parts[0]}
        scores.append({key: _compute_scores(moments[key], affine_map, metrics) for key in subsets})
        score_times.append(perf_counter() - fit_stop)
    results: Arguments = {"fit_time": np.array(fit_times), "score_time": np.array(score_times)}
    if arguments.get("return_estimator"):
        results["estimator"] = models
    if arguments.get("return_indices"):
        train_indices, test_indices = zip(*arguments["cv"], strict=True)
        results["indices"] = {"train": train_indices, "test": test_indices}
    for name in metrics:
        results |= {f"{key}_{name}": np.array([s[key][name] for s in scores]) for key in subsets}
    return results


@np.errstate(all="raise", under="ignore")
def _compute_scores(
    summary: FactoredMoments, model: AffineMap, metrics: dict[str, str]
) -> dict[str, float]:
    with configure_blas_threads(len(summary.eps), SMALL_CHOLESKY):
        rss = compute_residual_squares(summary, model)
        moments, _ = summary.moments()
    if "r2" in metrics.values() and not moments.scatter.diagonal()[-len(rss) :].all():
        raise ValueError("The R² of a constant target depends on the rounding of the predictions.")
    return {
        name: compute_fold_score(metric, rss[None], moments).item()
        for name, metric in metrics.items()
    }
