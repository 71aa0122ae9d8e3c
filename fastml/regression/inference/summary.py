"""The printable results of inference."""

from dataclasses import dataclass

import numpy as np

from fastml.regression.inference.table import CoefficientTable, TargetIndex, TargetValues


@dataclass(frozen=True, eq=False, repr=False)
class RegressionSummary(CoefficientTable):
    """The result of a least-squares model's `summary`, in float64. Print it for a table.

    If y was 2-D, `coef` to `bic` have a first axis for the targets.

    Attributes
    ----------
    names : list of p str
        "intercept" first, if one was fitted.
    coef, std_errors, t_values, p_values : (p,) arrays
        The p-values are two-sided, from Student's t with `df_test` degrees of freedom.
    conf_int : (p, 2) array
        The lower and upper bounds.
    residual_std : float
    r_squared, adjusted_r_squared : float
        Measured about zero if there is no intercept and the columns span no constant.
    f_statistic, f_p_value : float
        The test against a constant model; against zero if R² is measured about zero.
    log_likelihood, aic, bic : float
        For normal noise. Its variance is not counted as a parameter.
    estimable : (p,) bool array
        False where dependent columns leave a coefficient undetermined. Its `coef` is one of many
        that fit equally well, and its other entries are NaN.
    n_observations : float
        The number of rows of positive weight; with ``weight_type="frequency"``, their total weight.
    df_model : int
    df_resid : float
    confidence : float
    cov_type : str
    n_clusters : tuple of int
        For clustered errors, the count in each way.
    n_dropped : int
        The number of rows that ``missing="drop"`` excluded.

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> summary = LinearRegression().fit([[0], [1], [1]], [0, 1, 2]).summary()
    >>> summary.names, summary.std_errors.round(3)
    (['intercept', 'x0'], array([0.707, 0.866]))
    """

    names: list[str]
    coef: np.ndarray
    std_errors: np.ndarray
    t_values: np.ndarray
    p_values: np.ndarray
    conf_int: np.ndarray
    residual_std: TargetValues
    r_squared: TargetValues
    adjusted_r_squared: TargetValues
    f_statistic: TargetValues
    f_p_value: TargetValues
    log_likelihood: TargetValues
    aic: TargetValues
    bic: TargetValues
    estimable: np.ndarray
    n_observations: float
    df_model: int
    df_resid: float
    confidence: float
    cov_type: str
    n_dropped: int = 0

    @property
    def variance_inflation(self) -> dict[str, float]:
        """Each column's variance inflation factor; for a categorical one, the generalized one."""
        return self._compute_variance_inflation()

    def _get_title(self) -> str:
        return "Least squares"

    def _list_measures(self, index: TargetIndex) -> list[str]:
        return [
            f"R-squared {self.r_squared[index]:.4f}, "
            f"adjusted {self.adjusted_r_squared[index]:.4f}; "
            f"residual std {self.residual_std[index]:.5g}",
            f"F({self.df_model}, {self.df_test:.12g}) = {self.f_statistic[index]:.5g}, "
            f"p = {self.f_p_value[index]:.3g}; "
            f"AIC {self.aic[index]:.1f}, BIC {self.bic[index]:.1f}",
        ]


@dataclass(frozen=True, eq=False, repr=False)
class GLMSummary(CoefficientTable):
    """The result of a generalized linear model's `summary`. Print it for a table.

    Attributes
    ----------
    names : list of p str
        "intercept" first. With several classes, "class: name" for each class but the first, which
        is the reference.
    coef, std_errors, t_values, p_values : (p,) arrays
        `t_values` are z statistics: the p-values are two-sided, from the normal distribution.
    conf_int : (p, 2) array
    family, link : str
    deviance, null_deviance : float
        The null model has the offset and any intercept.
    dispersion : float
        1 for logistic and Poisson models. Otherwise, Pearson's chi-squared over `df_resid`.
    log_likelihood, aic, bic : float
        For a regressor they are NaN unless `summary` got the data and the power is 0, 1, 2 or 3.
    estimable, n_observations, df_model, df_resid, confidence, cov_type, n_clusters, n_dropped
        As in `RegressionSummary`.

    Examples
    --------
    >>> from fastml import LogisticRegression
    >>> X, y = [[0], [0], [1], [1], [1], [1]], [0, 1, 0, 1, 1, 1]
    >>> LogisticRegression(alpha=0).fit(X, y).summary().ratios.round(3)
    array([1., 3.])
    """

    names: list[str]
    coef: np.ndarray
    std_errors: np.ndarray
    t_values: np.ndarray
    p_values: np.ndarray
    conf_int: np.ndarray
    family: str
    link: str
    deviance: float
    null_deviance: float
    dispersion: float
    log_likelihood: float
    aic: float
    bic: float
    estimable: np.ndarray
    n_observations: float
    df_model: int
    df_resid: float
    confidence: float
    cov_type: str
    n_dropped: int = 0

    @property
    def df_test(self) -> float:
        """Infinity, since the tests are asymptotic."""
        return np.inf

    @property
    def ratios(self) -> np.ndarray:
        """``exp(coef)``: the odds ratios of a classifier, or the ratios of rates or means."""
        return self._exponentiate(self.coef)

    @property
    def ratio_conf_int(self) -> np.ndarray:
        """The (p, 2) bounds of `ratios`."""
        return self._exponentiate(self.conf_int)

    @property
    def variance_inflation(self) -> dict[str, float]:
        """As in `RegressionSummary`, with the rows weighted by their Fisher information."""
        if self.family == "Multinomial":
            raise AttributeError("variance_inflation needs one linear predictor, or two classes.")
        return self._compute_variance_inflation()

    def _exponentiate(self, values: np.ndarray) -> np.ndarray:
        if self.link == "identity":
            raise AttributeError("With the identity link, coef holds differences and not ratios.")
        with np.errstate(over="ignore"):
            return np.exp(values)

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        if self.link == "identity":
            return {}
        kind = "odds" if self.link == "logit" else "rate" if self.family == "Poisson" else "mean"
        lower, upper = self.ratio_conf_int.T
        return {f"{kind}_ratio": self.ratios, "ratio_lower": lower, "ratio_upper": upper}

    def _get_title(self) -> str:
        return f"{self.family} regression with the {self.link} link"

    def _list_measures(self, index: TargetIndex) -> list[str]:
        lines = [
            f"Deviance {self.deviance:.6g} on {self.df_resid:.12g} degrees of freedom, "
            f"null deviance {self.null_deviance:.6g}; dispersion {self.dispersion:.5g}",
            f"Log-likelihood {self.log_likelihood:.6g}; AIC {self.aic:.1f}, BIC {self.bic:.1f}",
        ]
        return lines[:1] if np.isnan(self.aic) else lines


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearSummary(CoefficientTable):
    """The result of `NonlinearRegression.summary`. Print it for a table.

    Attributes
    ----------
    names : list of p str
        Those of the model function's parameters.
    coef, std_errors, t_values, p_values : (p,) arrays
    conf_int : (p, 2) array
    residual_std : float
    at_bound : (p,) bool array
        True for a parameter on one of its bounds, where the tests do not hold.
    estimable, n_observations, df_resid, confidence, cov_type, n_clusters
        As in `RegressionSummary`.

    Examples
    --------
    >>> from fastml import NonlinearRegression
    >>> model = NonlinearRegression(lambda X, base: base ** X[:, 0])
    >>> summary = model.fit([[1], [2], [3]], [2.1, 3.9, 8.0]).summary()
    >>> summary.names, summary.std_errors.round(3)
    (['base'], array([0.008]))
    """

    names: list[str]
    coef: np.ndarray
    std_errors: np.ndarray
    t_values: np.ndarray
    p_values: np.ndarray
    conf_int: np.ndarray
    residual_std: float
    at_bound: np.ndarray
    estimable: np.ndarray
    n_observations: float
    df_resid: float
    confidence: float
    cov_type: str

    def _get_title(self) -> str:
        return "Nonlinear least squares"

    def _list_measures(self, index: TargetIndex) -> list[str]:
        lines = [f"Residual std {self.residual_std:.5g} on {self.df_resid:.12g} degrees of freedom"]
        if names := [repr(self.names[j]) for j in np.flatnonzero(self.at_bound)]:
            lines.append(f"On a bound, where these errors do not hold: {', '.join(names)}")
        return lines
