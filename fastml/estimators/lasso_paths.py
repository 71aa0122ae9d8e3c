"""`lasso_path` and `enet_path`, and the parameter checks that the estimators share with them."""

from numbers import Integral
from typing import Any

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, require_memory
from fastml._errors import make_parameter_error
from fastml.estimators._base import (
    Constraint,
    accept_options,
    check_flag,
    check_integer,
    check_number,
    check_optional_integer,
)
from fastml.regression.lasso import (
    AlphaGrid,
    compute_null_gradient,
    solve_elastic_net_path,
    solve_multi_task_path,
)
from fastml.regression.linear import make_problem
from fastml.regression.ridge_cv import as_alphas
from fastml.solvers.lasso import select_path_solver

type PathOutput = (
    tuple[np.ndarray, np.ndarray, np.ndarray] | tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]
)


def _check_precompute(name: str, value: object) -> None:
    is_option = isinstance(value, bool | np.bool_) or (isinstance(value, str) and value == "auto")
    if not (is_option or np.ndim(value) == 2):  # type: ignore[arg-type]
        raise make_parameter_error(name, "True, False, 'auto' or a matrix", value)


SOLVER_CONSTRAINTS: dict[str, Constraint] = {
    "fit_intercept": check_flag,
    "positive": check_flag,
    "precompute": _check_precompute,
    "copy_X": check_flag,
    "max_iter": check_optional_integer,
    "tol": check_number,
    "selection": accept_options("cyclic", "random"),
}


def as_alpha_grid(alphas: ArrayLike, eps: float) -> AlphaGrid:
    """Return the validated parameters `alphas` and `eps`."""
    if not check_number("eps", eps):
        raise make_parameter_error("eps", "a positive number", eps)
    if np.isscalar(alphas) or isinstance(alphas, Integral):
        return AlphaGrid(check_integer("alphas", alphas), float(eps))
    return AlphaGrid(np.sort(as_alphas(alphas, allow_zero=True))[::-1].copy(), float(eps))


def as_initial_coef(name: str, coef: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """Return the warm start `coef` as a float64 array of `shape`, with a row for each target."""
    values = np.array(coef, np.float64, ndmin=2)
    if values.shape != shape:
        raise ValueError(
            f"The warm start {name} has the shape {np.shape(coef)}, but the data has {shape[0]} "
            f"target(s) and {shape[1]} features."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"The warm start {name} contains NaN or infinity.")
    return values


def enet_path(
    X: MatrixLike,
    y: ArrayLike,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    alphas: int | ArrayLike = 100,
    precompute: bool | str | ArrayLike = "auto",
    Xy: ArrayLike | None = None,
    copy_X: bool = True,
    coef_init: ArrayLike | None = None,
    verbose: int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = False,
    max_iter: int | None = 1000,
    tol: float = 1e-4,
    random_state: int | np.random.RandomState | None = None,
    selection: str = "cyclic",
) -> PathOutput:
    """The coefficients of `ElasticNet` at each of many alphas.

    Parameters
    ----------
    X : (n, d) array, table or sparse matrix
    y : (n,) or (n, t) array
        As in scikit-learn, several targets select the same features: the L1 term is the sum of
        the Euclidean norms of each feature's t coefficients.
    l1_ratio : float, default=0.5
    eps : float, default=1e-3
        The ratio of the smallest alpha to the largest, at which all coefficients are zero.
    alphas : int or array, default=100
        The number of alphas, evenly spaced on a log scale, or their values.
    coef_init : (d,) or (t, d) array, optional
        A warm start for the first alpha.
    return_n_iter : bool, default=False
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative. Needs a 1-D y.
    sample_weight : (n,) array, optional
    fit_intercept : bool, default=False
        Whether to center X and y. scikit-learn's function never does.
    precompute, Xy, copy_X, verbose, check_input, max_iter, tol, random_state, selection
        Accepted as in scikit-learn, with no effect: every setting gives the optimum.

    Returns
    -------
    alphas : (n_alphas,) array
        In decreasing order.
    coefs : (d, n_alphas) or (t, d, n_alphas) array
    dual_gaps : (n_alphas,) array
    n_iters : list of int
        Only with `return_n_iter`.

    Examples
    --------
    >>> from fastml import enet_path
    >>> enet_path([[-1], [1]], [-2, 2], alphas=[4, 1])[1]
    array([[0., 1.]])
    """
    for name, constraint in SOLVER_CONSTRAINTS.items():
        constraint(name, locals()[name])
    l1_ratio, grid = check_number("l1_ratio", l1_ratio, 0, 1), as_alpha_grid(alphas, eps)
    positive, matrix = bool(positive), as_matrix(X, sparse=True)
    problem = make_problem(matrix, y, sample_weight, fit_intercept)
    t, d = problem.y.column_count, matrix.column_count
    if positive and problem.y.ndim > 1:
        raise ValueError("positive=True is not allowed for multi-output (y.ndim != 1).")
    alpha_count = grid.alphas if isinstance(grid.alphas, int) else len(grid.alphas)
    require_memory(24 * t * d * alpha_count, "the coefficient path", "use fewer alphas")
    start = None if coef_init is None else as_initial_coef("coef_init", coef_init, (t, d))
    prepared = select_path_solver(problem).prepare_problem(problem)
    if t > 1:
        path_alphas, coefs, gaps, counts = solve_multi_task_path(prepared, grid, l1_ratio, start)
    else:
        path_alphas = grid.make_alphas(l1_ratio, positive, compute_null_gradient(prepared))
        solution, gaps, counts = solve_elastic_net_path(
            prepared, path_alphas, l1_ratio, positive, None if start is None else start[0]
        )
        coefs = solution.coef if problem.y.ndim == 1 else solution.coef[None]
    output = path_alphas, coefs.astype(matrix.dtype, copy=False), gaps
    return (*output, list(map(int, counts))) if return_n_iter else output


def lasso_path(
    X: MatrixLike,
    y: ArrayLike,
    *,
    eps: float = 1e-3,
    alphas: int | ArrayLike = 100,
    **params: Any,
) -> PathOutput:
    """The coefficients of `Lasso` at each of many alphas: `enet_path` with ``l1_ratio=1``.

    Parameters
    ----------
    X, y, eps, alphas, **params
        As in `enet_path`.

    Returns
    -------
    alphas, coefs, dual_gaps : array
        As in `enet_path`.

    Examples
    --------
    >>> from fastml import lasso_path
    >>> lasso_path([[-1], [1]], [-2, 2], alphas=3, eps=0.25)[:2]
    (array([2. , 1. , 0.5]), array([[0. , 1. , 1.5]]))
    """
    return enet_path(X, y, l1_ratio=1.0, eps=eps, alphas=alphas, **params)
