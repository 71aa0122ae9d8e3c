"""Standard errors, tests and information criteria of a least-squares fit."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from fastml._matrix import compute_row_norms
from fastml.regression.inference.covariance import CoefficientCovariance
from fastml.regression.inference.factors import CovarianceFactors, compute_wald_statistic
from fastml.regression.inference.sandwich import Sandwich
from fastml.regression.inference.summary import RegressionSummary
from fastml.regression.inference.table import Terms, compute_t_tests


class Reparameterization(NamedTuple):
    """Parameters to report in place of the fitted ones. Both begin with any intercept.

    `matrix` (p, p) maps the fitted parameters to them, and `values` (t, p) is that product.
    """

    matrix: np.ndarray
    values: np.ndarray


def build_summary(
    fit: CoefficientCovariance,
    names: list[str],
    confidence: float,
    *,
    is_single_target: bool,
    reparameterization: Reparameterization | None = None,
    cov_type: str = "nonrobust",
    sandwiches: list[Sandwich] | None = None,
    terms: Terms | None = None,
) -> RegressionSummary:
    """Return the summary of `fit`. `sandwiches` are those of each target's scaled residuals.

    Without `terms`, the result has no covariance.
    """
    statistics, df = fit.statistics, fit.df_resid
    df_tests = sandwiches[0].df if sandwiches else df
    coef, scales, matrices = statistics["coef"].T.copy(), fit.sigma, None
    if sandwiches:
        scales, matrices = fit.residual_scales, np.array([s.matrix for s in sandwiches])
    factors = CovarianceFactors(fit.compute_loadings(), scales, matrices, fit.compute_null_space())
    if statistics["centred"]:
        names, coef = (
            ["intercept", *names],
            np.concatenate([statistics["intercept"][:, None], coef], 1),
        )
    if reparameterization is not None:
        coef, factors = reparameterization.values, factors.transform(reparameterization.matrix)
    # The whitened coefficients, whose squares add up to the explained sum of squares.
    effects = (statistics["root"] @ statistics["coef"][statistics["varying"]]).T
    df_model, constant = fit.rank, fit.find_constant_direction()
    if constant is not None:  # R² and F then compare with a constant, as with an intercept
        df_model -= 1
        effects = (effects - np.outer(effects @ constant, constant)) * (df_model > 0)
    index = 0 if is_single_target else slice(None)
    explained_norm, sigma = compute_row_norms(effects)[index], fit.sigma[index]
    residual_norm = statistics["residual_norm"][index]
    with np.errstate(all="ignore"):  # a perfect fit has infinite statistics
        if matrices is None:
            wald = (explained_norm / sigma) ** 2
        else:
            if constant is not None:
                complement = linalg.qr(constant[:, None])[0][:, 1:]
                effects, matrices = effects @ complement, complement.T @ matrices @ complement
            slopes = slice(matrices.shape[1] - df_model, None)
            pairs = zip(effects / scales[:, None], matrices[:, slopes, slopes], strict=True)
            wald = np.array([compute_wald_statistic(*pair) for pair in pairs])[index]
        f_statistic = wald / df_model
        total_norm, n = np.hypot(explained_norm, residual_norm), fit.row_count
        log_likelihood = -n * (np.log(residual_norm * math.sqrt(2 * math.pi * math.e / n)))
        log_likelihood += fit.log_precision_sum / 2
        deviance = -2 * log_likelihood
        std_errors = factors.compute_std_errors()[index]
        return RegressionSummary(
            **compute_t_tests(coef[index], std_errors, df_tests, confidence),
            residual_std=sigma,
            r_squared=(explained_norm / total_norm) ** 2,
            adjusted_r_squared=1 - (residual_norm / total_norm) ** 2 * (df + df_model) / df,
            f_statistic=f_statistic,
            f_p_value=special.fdtrc(df_model, df_tests, f_statistic),
            log_likelihood=log_likelihood,
            aic=2 * fit.n_parameters + deviance,
            bic=math.log(n) * fit.n_parameters + deviance,
            names=names,
            estimable=factors.null_space.find_estimable(),
            n_observations=n,
            df_model=df_model,
            df_resid=df,
            confidence=confidence,
            cov_type=cov_type,
            n_clusters=sandwiches[0].cluster_counts if sandwiches else (),
            _terms=terms,
            _factors=None if terms is None else factors,
        )
