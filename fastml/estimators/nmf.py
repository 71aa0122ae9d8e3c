"""Nonnegative matrix factorization with scikit-learn's interface."""

import math
from typing import Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._errors import warn_caller
from fastml._matrix import DesignMatrix
from fastml.decomposition.nmf.fit import NMFOptions, fit_nmf, solve_coefficients
from fastml.decomposition.nmf.initialization import Factors
from fastml.decomposition.nmf.iteration import IterationResult
from fastml.decomposition.nmf.updates import Penalty
from fastml.estimators._base import Estimator, check_flag, check_integer, check_number, check_option
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._random_state import check_random_state
from fastml.estimators._transformers import ComponentsMixin

_BETAS = {"frobenius": 2.0, "kullback-leibler": 1.0, "itakura-saito": 0.0}


@wrap_public_methods
class NMF(ComponentsMixin, TransformerMixin, Estimator):
    """Nonnegative matrix factorization: W >= 0 and H >= 0 such that ``W @ H`` approximates X.

    Parameters
    ----------
    n_components : int, "auto" or None
        None is the number of columns. So is "auto", unless a custom H determines the count.
    init : {"random", "nndsvd", "nndsvda", "nndsvdar", "custom"} or None
        The "nndsvd" forms start from the SVD, whose zeros "nndsvda" replaces by a constant and
        "nndsvdar" by small random values. "custom" takes W and H in `fit`. None is "nndsvda", or
        "random" if `n_components` exceeds ``min(n, d)``. Any start but "custom" is first improved
        by least squares if `beta_loss` is from 1 to 2; on a small X, beside seven random starts.
    solver : {"cd", "mu"}
        Any loss but "frobenius" needs "mu", the multiplicative update. "frobenius" uses coordinate
        descent, except with "mu" and ``init="custom"``, which keeps the zeros of W and H.
    beta_loss : float or {"frobenius", "kullback-leibler", "itakura-saito"}
        The beta-divergence to minimize; the names mean 2, 1 and 0.
    tol : float
        Stop when ten iterations decrease the loss by less than this fraction of the loss, or of its
        decrease so far if that is smaller. Multiplicative updates allow 10 times as much if
        `beta_loss` is from 1 to 2.
    max_iter : int
        The limit on the iterations after that improvement of the start.
    random_state : int, RandomState or None
        Used by "random" and "nndsvdar" only.
    alpha_W : float
        The penalty on W, which is multiplied by the number of columns.
    alpha_H : float or "same"
        The penalty on H, which is multiplied by the number of rows.
    l1_ratio : float
        The share of the L1 norm in each penalty. The rest is half the squared Frobenius norm.
    verbose : int
        If positive, print the loss during the fit.
    shuffle : bool
        Ignored; accepted for scikit-learn compatibility.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features_in_)
        H.
    reconstruction_err_ : float
        The square root of twice the divergence: for "frobenius", the norm of ``X - W @ H``.
    n_components_, n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import NMF
    >>> model = NMF(2)
    >>> W = model.fit_transform([[1, 0, 1], [0, 2, 2], [1, 2, 3]])
    >>> model.inverse_transform(W).round(3)
    array([[1., 0., 1.],
           [0., 2., 2.],
           [1., 2., 3.]])
    """

    _accepts_sparse = True

    def __init__(
        self,
        n_components: int | str | None = "auto",
        *,
        init: str | None = None,
        solver: str = "cd",
        beta_loss: float | str = "frobenius",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: int | np.random.RandomState | None = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        verbose: int = 0,
        shuffle: bool = False,
    ) -> None:
        self.n_components = n_components
        self.init = init
        self.solver = solver
        self.beta_loss = beta_loss
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.alpha_W = alpha_W
        self.alpha_H = alpha_H
        self.l1_ratio = l1_ratio
        self.verbose = verbose
        self.shuffle = shuffle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def fit(self, X: MatrixLike, y: ArrayLike | None = None, **params: MatrixLike) -> Self:
        """Factorize X. `params` are the W and H of `fit_transform`; y is ignored."""
        self._factorize(X, **params)
        return self

    def fit_transform(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        W: MatrixLike | None = None,
        H: MatrixLike | None = None,
    ) -> np.ndarray:
        """Factorize X, and return W. With ``init="custom"``, start from `W` and `H`."""
        return self._factorize(X, W, H)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the W that minimizes the loss for X, with H fixed."""
        matrix = self._read_query_matrix(X)
        H = _read_factor("components_", self.components_, (None, matrix.column_count))
        W, convergence = solve_coefficients(matrix, H, self._make_options())
        self._warn_unless_converged(convergence)
        return W.astype(matrix.dtype, copy=False)

    def _factorize(
        self, X: MatrixLike, W: MatrixLike | None = None, H: MatrixLike | None = None
    ) -> np.ndarray:
        options, matrix = self._make_options(), self._read_matrix(X)
        component_count, init = self._resolve_init(matrix, W, H)
        if options.is_multiplicative and init == "nndsvd":
            warn_caller(
                "The multiplicative update ('mu') solver cannot update zeros present in the "
                "initialization, and init='nndsvd' has many. Use 'nndsvda' or 'nndsvdar'."
            )
        rng = check_random_state(self.random_state)
        result = fit_nmf(matrix, component_count, init, rng, options)
        self._warn_unless_converged(result.convergence)
        self.components_ = result.H.astype(matrix.dtype, order="C")
        self.n_components_, self.n_iter_ = component_count, result.convergence.iteration_count
        self.reconstruction_err_ = result.error
        self._store_features(matrix)
        return result.W.astype(matrix.dtype, copy=False)

    def _resolve_init(
        self, X: DesignMatrix, W: MatrixLike | None, H: MatrixLike | None
    ) -> tuple[int, str | Factors]:
        """Return the number of components, and the name of a method or the custom factors."""
        check_option("init", self.init, (None, "random", "nndsvd", "nndsvda", "nndsvdar", "custom"))
        (n, d), is_default = X.shape, self.n_components in (None, "auto")
        k = d if is_default else check_integer("n_components", self.n_components)
        if self.init == "custom":
            H = _read_initial_factor("H", H, (None if self.n_components == "auto" else k, d))
            return len(H), (_read_initial_factor("W", W, (n, len(H))), H.T)
        if W is not None or H is not None:
            message = f"When init!='custom', provided W or H are ignored; init={self.init!r}."
            warn_caller(message, RuntimeWarning)
        if self.init not in (None, "random") and k > min(n, d):
            raise ValueError(
                f"init = '{self.init}' can only be used when n_components <= "
                f"min(n_samples, n_features), but {k} > {min(n, d)}."
            )
        return k, self.init or ("nndsvda" if k <= min(n, d) else "random")

    def _make_options(self) -> NMFOptions:
        check_option("solver", self.solver, ("cd", "mu"))
        check_flag("shuffle", self.shuffle)
        if isinstance(self.beta_loss, str):
            check_option("beta_loss", self.beta_loss, _BETAS)
            beta = _BETAS[self.beta_loss]
        else:
            beta = check_number("beta_loss", self.beta_loss, -math.inf)
        if self.solver == "cd" and beta != 2:
            raise ValueError(
                "Invalid beta_loss parameter: solver 'cd' does not handle "
                f"beta_loss = {self.beta_loss!r}. Pass solver='mu'."
            )
        alpha_W = check_number("alpha_W", self.alpha_W)
        alpha_H = alpha_W if self.alpha_H == "same" else check_number("alpha_H", self.alpha_H)
        l1_ratio = check_number("l1_ratio", self.l1_ratio, 0, 1)
        penalty = Penalty(l1_ratio, 1 - l1_ratio)
        return NMFOptions(
            beta,
            penalty.scale(alpha_W),
            penalty.scale(alpha_H),
            check_integer("max_iter", self.max_iter),
            check_number("tol", self.tol),
            is_multiplicative=beta != 2 or (self.solver == "mu" and self.init == "custom"),
            report=_print_loss if self.verbose else None,
        )

    def _warn_unless_converged(self, convergence: IterationResult | None) -> None:
        if convergence and convergence.remaining_decrease is not None and self.tol:
            message = (
                f"Maximum number of iterations {self.max_iter} reached, but the last ten decreased"
                f" the loss by a fraction of {convergence.remaining_decrease:.3g}."
                " Increase max_iter or tol."
            )
            warn_caller(message, ConvergenceWarning)


def _print_loss(iteration: int, loss: float) -> None:
    print(f"Iteration {iteration}, loss: {loss:.8g}")


def _read_initial_factor(
    name: str, values: MatrixLike | None, shape: tuple[int | None, int]
) -> np.ndarray:
    if values is None:
        raise ValueError(f"init='custom' needs the argument {name}, but it is None.")
    if not (factor := _read_factor(name, values, shape)).any():
        raise ValueError(f"Array passed to NMF (input {name}) is full of zeros.")
    return factor


def _read_factor(name: str, values: MatrixLike, shape: tuple[int | None, int]) -> np.ndarray:
    """Return a float64 copy of a nonnegative factor of `shape`, in which None allows any size."""
    matrix, label = as_matrix(values, name), f"NMF (input {name})"
    for axis, size, expected in zip(("first", "second"), matrix.shape, shape, strict=True):
        if expected not in (None, size):
            raise ValueError(
                f"Array with wrong {axis} dimension passed to {label}. "
                f"Expected {expected}, but got {size}."
            )
    factor = matrix.copy_finite_rows(slice(0, matrix.row_count))
    if factor.min() < 0:
        raise ValueError(f"Negative values in data passed to {label}: {factor.min():.6g}.")
    return factor
