"""PoissonRegressor, GammaRegressor and TweedieRegressor."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike, as_weights
from fastml._data.inputs import as_columns
from fastml._data.sources import Batch, RepeatableSource
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._matrix.arrays import convert_dtype, get_namespace
from fastml._matrix.weights import sum_weights
from fastml.estimators._base import check_number, check_option, check_single_target
from fastml.estimators._glm import GeneralizedLinearModel
from fastml.estimators._glm_rows import (
    TargetEncoder,
    encode_batch,
    map_source,
    read_finite_values,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.objectives import DevianceLoss, make_tweedie_loss
from fastml.regression.glm import GLMResult, compute_explained_deviance
from fastml.solvers import LinearProblem
from fastml.solvers.descent.distributed import compute_source_weight


class GeneralizedLinearRegressor(RegressorMixin, GeneralizedLinearModel):
    """A Tweedie family, which a subclass selects in `_get_loss`."""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.verbose = verbose
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _get_loss(self) -> DevianceLoss:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with suppress(ValueError):  # `fit` reports an invalid parameter
            tags.target_tags.positive_only = self._get_loss().power > 0
        return tags

    def _read_targets(
        self, batch: Batch, weights: np.ndarray | None
    ) -> tuple[DevianceLoss, np.ndarray, np.ndarray | None, float]:
        loss = self._get_loss()
        targets, _ = _validate_targets(loss, batch, weights)
        return loss, targets, weights, sum_weights(weights, len(targets))

    def _learn_source_targets(
        self, source: RepeatableSource
    ) -> tuple[DevianceLoss, TargetEncoder, float]:
        loss = self._get_loss()
        return loss, partial(_validate_targets, loss), compute_source_weight(source)

    def _store_result(self, X: DesignMatrix, result: GLMResult) -> None:
        self._store_solution(X, result.solution)
        self.n_iter_ = result.optimization.n_iter

    def predict(self, X: MatrixLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict the mean of y.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix
        offset : (n,) array, number or column name, optional
            By default, the column that `fit` named as the offset, or else 0.

        Returns
        -------
        (n,) array
        """
        return self._map_predictor(self._compute_mean, X, offset)

    def _compute_mean(self, predictor: np.ndarray, dtype: np.dtype) -> np.ndarray:
        mean = self._get_loss().link.compute_mean(predictor[:, 0], get_namespace(predictor))
        return convert_dtype(mean, dtype)

    def score(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return D², the fraction of the deviance of an intercept and the offset that is explained.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix
        y : (n,) array or column name
        sample_weight : (n,) array or column name, optional
        offset : (n,) array, number or column name, optional
            As in `predict`.

        Returns
        -------
        float
        """
        self._require_target(y)
        matrix = self._read_query_matrix(X)
        offset = self._offset_column if offset is None else offset
        weights = as_weights(sample_weight, matrix.row_count)
        rows = self._replace_by_predictor(Batch(matrix, y, weights, offset=offset))
        problem = LinearProblem(rows.X, rows.read_targets(), weights, np.zeros(1), True)
        return compute_explained_deviance(
            problem._replace(loss=self._get_loss(), offset=rows.offset)
        )

    def _score_source(self, source: RepeatableSource) -> float:
        layout, source = (
            DenseMatrix([np.zeros((1, 1))]),
            map_source(source, self._replace_by_predictor),
        )
        problem = LinearProblem(layout, layout, None, np.zeros(1), True, source=source)
        return compute_explained_deviance(
            problem._replace(loss=self._get_loss(), offset=np.zeros(1))
        )

    def _replace_by_predictor(self, batch: Batch) -> Batch:
        """Return the validated `batch`, whose X is the linear predictor without the offset."""
        X = self._read_matching_matrix(batch.X)
        predictor = X.wrap_values(self._predict_targets(X, self._get_dense_coef(), np.float64))
        encode_targets = partial(_validate_targets, self._get_loss())
        return encode_batch(encode_targets, 1, batch._replace(X=predictor, table=predictor))


def _validate_targets(
    loss: DevianceLoss, batch: Batch, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    matrix = as_columns(batch.require_y(), batch.X, "y")
    check_single_target(matrix)
    targets, first_row = read_finite_values(matrix), getattr(matrix, "first_row", 0)
    loss.validate_target(targets, matrix.xp, first_row)
    return targets, weights


@wrap_public_methods
class PoissonRegressor(GeneralizedLinearRegressor):
    """A model of counts and rates, whose mean is ``exp(X @ coef + intercept + offset)``.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, which is added to half the mean deviance.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, which sets coefficients to exactly 0.
    fit_intercept : bool, default=True
    solver : str, default="auto"
        Accepts scikit-learn's names. Newton's method is used for all of them.
    max_iter : int, default=100
        The maximum number of Newton iterations.
    tol : float, default=1e-4
        Stop after a step of about `tol` standard errors. The remaining error is far smaller.
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
    verbose : int, default=0
        If positive, a progress bar shows each pass over a source.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : float
    n_iter_ : int
    coef_names_ : (d,) array
    solver_ : str
    n_features_in_ : int
    feature_names_in_ : array
        Set if X has string column names.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import PoissonRegressor
    >>> X, claims, years = [[0], [0], [1], [1]], [1, 2, 9, 3], [1, 2, 3, 1]
    >>> model = PoissonRegressor(alpha=0).fit(X, claims, offset=np.log(years))
    >>> model.predict([[0], [1]]).round(6)  # claims per year
    array([1., 3.])
    """

    def _get_loss(self) -> DevianceLoss:
        return make_tweedie_loss(1.0)


@wrap_public_methods
class GammaRegressor(GeneralizedLinearRegressor):
    """A log-linear model of positive amounts whose standard deviation grows with their mean.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, which is added to half the mean deviance.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, which sets coefficients to exactly 0.
    fit_intercept : bool, default=True
    solver : str, default="auto"
        Accepts scikit-learn's names. Newton's method is used for all of them.
    max_iter : int, default=100
        The maximum number of Newton iterations.
    tol : float, default=1e-4
        Stop after a step of about `tol` standard errors. The remaining error is far smaller.
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
    verbose : int, default=0
        If positive, a progress bar shows each pass over a source.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : float
    n_iter_ : int
    coef_names_ : (d,) array
    solver_ : str
    n_features_in_ : int
    feature_names_in_ : array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import GammaRegressor
    >>> model = GammaRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 10, 30])
    >>> model.predict([[0], [1]]).round(6)
    array([ 2., 20.])
    """

    def _get_loss(self) -> DevianceLoss:
        return make_tweedie_loss(2.0)


@wrap_public_methods
class TweedieRegressor(GeneralizedLinearRegressor):
    """A model whose variance is proportional to ``mean**power``.

    Parameters
    ----------
    power : float, default=0.0
        0 is normal, 1 Poisson, 2 gamma and 3 inverse Gaussian. Between 1 and 2, y is a sum of a
        random number of amounts, and may be 0. No distribution has a power between 0 and 1.
    alpha : float, default=1.0
        The strength of the penalty, which is added to half the mean deviance.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, which sets coefficients to exactly 0.
    fit_intercept : bool, default=True
    link : {"auto", "identity", "log"}, default="auto"
        "auto" is the identity for a power of at most 0, and otherwise the logarithm.
    solver : str, default="auto"
        Accepts scikit-learn's names. Newton's method is used for all of them.
    max_iter : int, default=100
        The maximum number of Newton iterations.
    tol : float, default=1e-4
        Stop after a step of about `tol` standard errors. The remaining error is far smaller.
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
    verbose : int, default=0
        If positive, a progress bar shows each pass over a source.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : float
    n_iter_ : int
    coef_names_ : (d,) array
    solver_ : str
    n_features_in_ : int
    feature_names_in_ : array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import TweedieRegressor
    >>> model = TweedieRegressor(power=1.5, alpha=0).fit([[0], [0], [1], [1]], [0, 4, 0, 40])
    >>> model.predict([[0], [1]]).round(6)
    array([ 2., 20.])
    """

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        link: str = "auto",
        solver: str = "auto",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        verbose: int = 0,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        super().__init__(
            alpha=alpha,
            l1_ratio=l1_ratio,
            fit_intercept=fit_intercept,
            solver=solver,
            max_iter=max_iter,
            tol=tol,
            warm_start=warm_start,
            verbose=verbose,
            categorical_features=categorical_features,
            handle_unknown=handle_unknown,
            missing=missing,
        )
        self.power = power
        self.link = link

    def _get_loss(self) -> DevianceLoss:
        power = check_number("power", self.power, -math.inf)
        check_option("link", self.link, ("auto", "identity", "log"))
        return make_tweedie_loss(power, power > 0 if self.link == "auto" else self.link == "log")
