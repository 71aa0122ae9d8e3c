"""`summary` and `predict_interval`, for any estimator that fits by least squares."""

__lazy_modules__ = [
    "fastml.estimators._summaries",
    "fastml.regression.inference.influence",
    "fastml.regression.inference.many_levels",
    "fastml.regression.inference.report",
    "fastml.regression.inference.residuals",
    "fastml.regression.inference.summary",
]

from dataclasses import replace
from functools import partial

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import Batch, as_source
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Estimator, check_option
from fastml.estimators._summaries import (
    check_confidence,
    check_weight_type,
    has_data,
    list_terms,
    read_covariance_options,
    reduce_training_data,
    require_rows_in_memory,
)
from fastml.regression.inference.covariance import CoefficientCovariance
from fastml.regression.inference.influence import Influence
from fastml.regression.inference.many_levels import ManyLevelsFit
from fastml.regression.inference.report import Reparameterization, build_summary
from fastml.regression.inference.residuals import (
    check_residuals,
    compute_residual_influence,
    reduce_residual_batch,
)
from fastml.regression.inference.sandwich import compute_sandwich
from fastml.regression.inference.summary import RegressionSummary
from fastml.regression.linear import make_problem
from fastml.solvers.level_elimination import has_many_levels
from fastml.solvers.statistics import InferenceStatistics

_MAX_FACTORED_COLUMNS = 2048  # beyond this, `summary` eliminates the largest categorical column


class InferenceMixin(Estimator):
    """Inference for a model whose `fit` sets `coef_` and `_inference_statistics`.

    A model that fits an expansion of X overrides `_build_design_matrix`, `_get_term_names` and
    `_get_reparameterization`.
    """

    coef_: np.ndarray
    fit_intercept: bool
    _inference_statistics: InferenceStatistics | None = None

    def _build_design_matrix(self, X: MatrixLike) -> DesignMatrix:
        """Validate X, and return its design matrix."""
        return self._read_query_matrix(X)

    def _get_term_names(self) -> list[str]:
        """Return the name of each reported coefficient."""
        return self._list_column_names()

    def _get_reparameterization(self) -> Reparameterization | None:
        """Return the map from the fitted to the reported coefficients, or None for the identity."""
        return None

    def _compute_missing_statistics(
        self, X: MatrixLike | None, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> bool:
        """Set `_inference_statistics` from the training data if it is None. Return True if set."""
        return False

    def summary(
        self,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        maxlags: int | None = None,
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> RegressionSummary:
        """Return standard errors, tests and measures of fit.

        Parameters
        ----------
        X, y, sample_weight : optional
            The arguments of `fit`, in memory or as a source of batches. Robust errors need them,
            and so does a table of over 1,024 expanded columns, or a large sparse X that was solved
            by iteration.
        cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"}
            "HC0" to "HC3" are robust to heteroscedasticity, "cluster" also to correlation within
            `groups`, and "HAC" (Newey-West) also to correlation between nearby rows.
        groups : (n,) or (n, 2) array or table, or one or two column names, optional
            Each row's cluster, in one or two ways.
        maxlags : int, optional
            For "HAC", the largest distance between correlated rows.
        confidence : float, default=0.95
            The level of the confidence intervals.
        weight_type : {"precision", "frequency"}, optional
            Whether a weight is the inverse variance of its row up to a common factor, as in
            statsmodels' `WLS`, or a number of repeated rows. The default is "precision", but
            "frequency" for a model stored by fastml 0.1.0.

        Returns
        -------
        RegressionSummary

        Examples
        --------
        >>> from fastml import LinearRegression
        >>> X, y = [[0], [1], [2], [3]], [0, 2, 3, 7]
        >>> model = LinearRegression().fit(X, y)
        >>> model.summary().std_errors.round(3)
        array([0.794, 0.424])
        >>> model.summary(X, y, cov_type="HC1").std_errors.round(3)
        array([0.393, 0.359])
        """
        options = read_covariance_options(cov_type, groups, maxlags)
        is_data_given = has_data(X, y, sample_weight)
        is_row_wise = cov_type not in ("cluster", "HAC")
        if is_row_wise and (fit := self._refit_many_levels(X, y, sample_weight, weight_type)):
            check_confidence(confidence)
            names, is_single_target = self._get_term_names(), np.ndim(self.coef_) == 1
            return self._add_dropped_count(
                fit.build_summary(names, confidence, cov_type, is_single_target)
            )
        is_factored_now = is_data_given and self._compute_missing_statistics(X, y, sample_weight)
        covariance, sandwiches = self._make_covariance(confidence, weight_type), None
        if cov_type != "nonrobust" or (is_data_given and not is_factored_now):
            reducer = partial(reduce_residual_batch, covariance, options)
            data = X, y, sample_weight, groups
            sums = reduce_training_data(self, self._build_design_matrix, reducer, options, *data)
            check_residuals(covariance, sums.parts[0])
            counts = covariance.row_count, covariance.n_parameters
            sandwiches = [compute_sandwich(part, cov_type, *counts) for part in sums.parts[1:]]
        names = self._get_term_names()
        summary = build_summary(
            covariance,
            names,
            confidence,
            is_single_target=np.ndim(self.coef_) == 1,
            reparameterization=self._get_reparameterization(),
            cov_type=cov_type,
            sandwiches=sandwiches or None,
            terms=list_terms(self, names, covariance.statistics["centred"]),
        )
        return self._add_dropped_count(summary)

    def _add_dropped_count(self, summary: RegressionSummary) -> RegressionSummary:
        return replace(summary, n_dropped=self._schema.dropped_count) if self._schema else summary

    def _refit_many_levels(
        self,
        X: MatrixLike | None,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        weight_type: str | None,
    ) -> ManyLevelsFit | None:
        """Return the fit to a table in memory, if it has too many levels to factor X'X."""
        self._require_fitted()
        if X is None or y is None or np.shape(self.coef_)[-1] <= _MAX_FACTORED_COLUMNS:
            return None
        if getattr(self, "positive", False) or as_source(X, y, sample_weight):
            return None
        if not has_many_levels(matrix := self._build_design_matrix(X), _MAX_FACTORED_COLUMNS):
            return None
        check_weight_type(weight_type)
        self._check_target_order(y)
        fit = ManyLevelsFit(make_problem(matrix, y, sample_weight, self.fit_intercept), weight_type)
        fit.require_same_coef(np.atleast_2d(self.coef_).T)
        return fit

    def predict_interval(
        self,
        X: MatrixLike,
        *,
        kind: str = "prediction",
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> np.ndarray:
        """Return the lower and upper bound of each prediction, for noise of constant variance.

        Parameters
        ----------
        X : (n, d) array or table
        kind : {"prediction", "confidence"}
            Whether to bound a new observation of weight 1, or the mean of such observations.
        confidence : float, default=0.95
        weight_type : {"precision", "frequency"}, optional
            As in `summary`.

        Returns
        -------
        (n, 2) or (n, t, 2) float64 array
            NaN for a row that breaks a linear relation which held among the fitted columns.

        Examples
        --------
        >>> from fastml import LinearRegression
        >>> model = LinearRegression().fit([[0], [1], [2], [3]], [0, 2, 3, 7])
        >>> model.predict_interval([[1.5]], kind="confidence").round(2)
        array([[0.96, 5.04]])
        """
        check_option("kind", kind, ("prediction", "confidence"))
        covariance = self._make_covariance(confidence, weight_type)
        bounds = covariance.compute_intervals(
            self._build_design_matrix(X), confidence, kind == "prediction"
        )
        return bounds[:, 0] if np.ndim(self.coef_) == 1 else bounds

    def compute_influence(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        weight_type: str | None = None,
    ) -> Influence:
        """Return each training row's leverage, studentized residual and Cook's distance.

        The arguments are those of `summary`, in memory.
        """
        require_rows_in_memory(X)
        self._compute_missing_statistics(X, y, sample_weight)
        covariance = self._make_covariance(0.95, weight_type)
        self._check_target_order(y)
        batch = Batch(self._build_design_matrix(X), y, sample_weight)
        is_single_target = np.ndim(self.coef_) == 1
        return compute_residual_influence(covariance, batch, is_single_target=is_single_target)

    def _make_covariance(self, confidence: float, weight_type: str | None) -> CoefficientCovariance:
        self._require_fitted()
        check_weight_type(weight_type)
        check_confidence(confidence)
        if (statistics := self._inference_statistics) is None:
            raise ValueError(
                "Inference needs an ordinary least-squares fit: its formulas do not hold with a "
                "penalty, with positive=True, or with more columns than rows. If a large sparse X "
                "was solved by iteration, call summary(X, y) first, which factors it."
            )
        return CoefficientCovariance(statistics, weight_type)
