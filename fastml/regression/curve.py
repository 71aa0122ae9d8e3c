"""`curve_fit`: SciPy's interface to the nonlinear fit."""

import inspect
import math
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from fastml._data.conversion import as_array
from fastml._linalg.spectrum import EPS
from fastml.optimize.levenberg_marquardt import IterationCallback
from fastml.optimize.residuals import Curve, ModelFunction
from fastml.optimize.robust import get_robust_loss
from fastml.regression.outliers import fit_with_outliers

from .curve_data import read_curve_data, require_finite
from .nonlinear import NonlinearFit, SearchSettings
from .starts import ParameterBounds, RandomSeed, validate_starts_and_bounds

_METHODS = (None, "lm", "trf", "dogbox", "gd")
# These tune SciPy's solvers, or stop them earlier than ours does. None changes the minimum.
_IGNORED_OPTIONS = {"xtol", "gtol", "factor", "diag", "x_scale", "verbose"}
_IGNORED_OPTIONS |= {"tr_solver", "tr_options", "jac_sparsity", "workers"}
_ACCEPTED_OPTIONS = _IGNORED_OPTIONS | {
    "maxfev",
    "max_nfev",
    "ftol",
    "col_deriv",
    "loss",
    "f_scale",
    "callback",
}
_ACCEPTED_OPTIONS |= {"epsfcn", "diff_step"}


def _read_relative_steps(options: dict[str, Any], parameter_count: int) -> list[float] | None:
    """Return each parameter's relative finite-difference step, from `diff_step` or `epsfcn`."""
    name = "epsfcn" if options.get("diff_step") is None else "diff_step"
    if (value := options.get(name)) is None:
        return None
    steps = np.asarray(value)
    is_numeric = steps.dtype.kind in "iuf" and steps.size in (1, parameter_count)
    if not (is_numeric and np.isfinite(steps).all()):
        raise ValueError(
            f"{name} must be a finite number or {parameter_count} of them, got {value!r}."
        )
    steps = np.sqrt(steps.clip(0)) if name == "epsfcn" else np.abs(steps)
    # The automatic steps already suit a model that is accurate to float64 rounding.
    return np.resize(steps, parameter_count).tolist() if steps.max() > 2 * EPS**0.5 else None


def _make_whitener(sigma: np.ndarray, row_count: int) -> np.ndarray:
    """Return ``1 / sigma``, or the lower Cholesky factor if `sigma` is a covariance matrix."""
    if sigma.ndim == 2 and sigma.size > 1:
        require_finite(sigma, "sigma")
        try:
            return linalg.cholesky(sigma, lower=True, check_finite=False)
        except linalg.LinAlgError:
            raise ValueError("`sigma` must be positive definite.") from None
    is_nonzero = np.abs(sigma.ravel()) > 0
    if not is_nonzero.all():
        raise ValueError(f"`sigma` is zero or NaN at point {is_nonzero.argmin()}.")
    return np.divide(1.0, sigma.ravel(), out=np.empty(row_count))


def _wrap_callback(callback: Callable[..., object], curve: Curve) -> IterationCallback:
    """Wrap a SciPy `callback`, which takes `intermediate_result` or else the parameters."""
    from scipy.optimize import OptimizeResult

    takes_result = "intermediate_result" in inspect.signature(callback).parameters

    def report(params: np.ndarray, loss: float, n_iter: int) -> None:
        try:
            if takes_result:
                state = OptimizeResult(
                    x=params.copy(), fun=curve.compute_residuals(params), cost=loss / 2
                )
                state.update(nit=n_iter, nfev=n_iter + 1)
                callback(intermediate_result=state)
            else:
                callback(params.copy())
        except StopIteration:
            raise RuntimeError(
                "Optimal parameters not found: callback raised StopIteration."
            ) from None

    return report


def _make_infodict(fit: NonlinearFit) -> dict[str, np.ndarray | int]:
    """Return MINPACK's `infodict`. ``fjac.T`` holds R of the pivoted QR of the Jacobian."""
    gram_factor, p = fit.linearization.gram_factor, len(fit.solution.x)
    q, r, pivots = linalg.qr(gram_factor[:, :p], pivoting=True)
    fjac = np.zeros((p, max(len(fit.residuals), p)))
    fjac[:, :p] = r.T
    factors = {"fjac": fjac, "ipvt": pivots, "qtf": gram_factor[:, p] @ q}
    return {"nfev": fit.solution.n_iter + 1, "fvec": fit.residuals, **factors}


def curve_fit(
    f: ModelFunction,
    xdata: object,
    ydata: ArrayLike,
    p0: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: ParameterBounds = (-math.inf, math.inf),
    method: str | None = None,
    jac: ModelFunction | str | None = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    n_starts: int = 1,
    random_state: RandomSeed = 0,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit ``ydata = f(xdata, *params) + noise`` by least squares, as SciPy's `curve_fit` does.

    Parameters
    ----------
    f : callable
        The model, in ordinary NumPy. Its derivatives are found automatically.
    xdata : array or any object
        Numbers are converted to float64. A Series or table keeps its type.
    ydata : array of shape (n,), or float
        A single value is broadcast to the shape of the model's output.
    p0 : array of shape (p,), optional
        The initial parameters. By default all ones, or a point within the bounds.
    sigma : float, or array of shape (n,) or (n, n), optional
        The standard deviations of `ydata`, or its covariance matrix.
    absolute_sigma : bool, default=False
        If True, do not scale the covariance by the residual variance.
    check_finite : bool, optional
        Raise `ValueError` for NaN or infinity in `xdata`. True unless `nan_policy` is set.
    bounds : (lower, upper) or scipy.optimize.Bounds
    method : {"lm", "trf", "dogbox", "gd"}, optional
        "gd" is gradient descent. The others all mean Levenberg-Marquardt, which takes bounds.
    jac : callable, optional
        ``jac(xdata, *params)`` of shape (n, p). A SciPy scheme name means None.
    full_output : bool, default=False
    nan_policy : {"raise", "omit"}, optional
    n_starts : int, default=1
        Search from this many starts, `p0` and random ones, and keep the best fit.
    random_state : int, Generator or None, default=0
    **kwargs
        `maxfev` or `max_nfev` limits the iterations from each start. `ftol` is the minimum
        predicted relative decrease of the loss. `col_deriv`, `loss`, `f_scale` and `callback` are
        SciPy's. `epsfcn` and `diff_step` set the minimum finite-difference step, for a model with
        noisy or rounded output. Other solver options are accepted and ignored.

    Returns
    -------
    popt : ndarray of shape (p,)
    pcov : ndarray of shape (p, p)
        Infinite, with an `OptimizeWarning`, if the data does not determine the parameters.
    infodict, mesg, ier
        With `full_output`, as in SciPy.

    Raises
    ------
    RuntimeError
        If the search does not converge.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import curve_fit
    >>> x = np.linspace(0, 4, 20)
    >>> popt, pcov = curve_fit(lambda x, a, b: a * np.exp(-b * x), x, 2.5 * np.exp(-1.3 * x))
    >>> popt
    array([2.5, 1.3])
    """
    if "args" in kwargs:
        raise ValueError("'args' is not a supported keyword argument.")
    if unknown := kwargs.keys() - _ACCEPTED_OPTIONS:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {min(unknown)!r}")
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}, got {method!r}.")
    if not (callable(jac) or jac in (None, "2-point", "3-point", "cs")):
        raise ValueError(f"jac must be callable, '2-point', '3-point' or 'cs', got {jac!r}.")
    if not (isinstance(n_starts, int | Integral) and n_starts >= 1):
        raise ValueError(f"n_starts must be an integer of at least 1, got {n_starts!r}.")
    p0 = None if p0 is None else as_array(p0, "p0").ravel()
    starts, bound_array = validate_starts_and_bounds(f, p0, bounds, n_starts, random_state)
    x, y, sigma_array = read_curve_data(
        xdata, ydata, sigma, check_finite, nan_policy, lambda x: f(x, *starts[0])
    )
    n, p = y.size, starts.shape[1]
    if 1 < n < p and method in (None, "lm") and not np.isfinite(bound_array).any():
        raise TypeError(
            f"The number of func parameters={p} must not exceed the number of data points={n}"
        )

    curve = Curve(f, x, y.ravel(), None if sigma_array is None else _make_whitener(sigma_array, n))
    if y.ndim > 1 and y.squeeze().ndim > 1:
        curve.y_shape = y.squeeze().shape
    if callable(jac):
        is_transposed = kwargs.get("col_deriv")
        curve.jacobian = (lambda *args: np.transpose(jac(*args))) if is_transposed else jac
    elif kwargs:
        curve.relative_steps = _read_relative_steps(kwargs, p)
    max_iter = kwargs.get("max_nfev") or kwargs.get("maxfev")
    loss = get_robust_loss(kwargs.get("loss", "linear"), kwargs.get("f_scale", 1.0))
    report = None if kwargs.get("callback") is None else _wrap_callback(kwargs["callback"], curve)
    use_descent = method == "gd" and not report
    settings = SearchSettings(
        bound_array, use_descent, None, kwargs.get("ftol"), max_iter, loss, report
    )
    fit = fit_with_outliers(curve, starts, settings)
    solution, inverse = fit.solution, fit.linearization.inverse
    if not solution.converged:
        raise RuntimeError(
            f"Optimal parameters not found: the search reached maxfev = {solution.n_iter} with a "
            f"gradient norm of {solution.gradient_norm:.3g}. Raise maxfev or try another p0."
        )

    if inverse is None or not (absolute_sigma or n > p):
        from scipy.optimize import OptimizeWarning

        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, OptimizeWarning, stacklevel=2)
        covariance = np.full((p, p), np.inf)
    else:
        covariance = inverse if absolute_sigma else inverse * (solution.loss / (n - p))
    if full_output:
        return solution.x, covariance, _make_infodict(fit), "No step lowers the sum of squares.", 1
    return solution.x, covariance
