"""Inference for an unpenalized generalized linear model."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from fastml._data.groups import Grouping
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import sum_weights
from fastml.moments.summaries import Summaries
from fastml.objectives import (
    DevianceLoss,
    IdentityLink,
    LogisticLoss,
    Loss,
    MultinomialLoss,
)
from fastml.regression.glm import GLMStatistics
from fastml.regression.inference.factors import CovarianceFactors, NullSpace
from fastml.regression.inference.sandwich import (
    DATA_MISMATCH_MESSAGE,
    CovarianceOptions,
    compute_sandwich,
    reduce_scores,
)
from fastml.regression.inference.scores import Scores
from fastml.regression.inference.summary import GLMSummary
from fastml.regression.inference.table import Terms, compute_t_tests
from fastml.regression.inference.whitened import WhitenedFit, invert_gram_factor

# X, the targets or class indices, the weights and the offset.
type Rows = tuple[DesignMatrix, np.ndarray, np.ndarray | None, np.ndarray | None]

_FAMILY_NAMES = {0: "Normal", 1: "Poisson", 2: "Gamma", 3: "Inverse Gaussian"}


class GLMInference:
    """The covariance of a fit, from its Fisher information.

    Attributes
    ----------
    power : float or None
        That of a Tweedie family, or None for a classifier.
    dispersion : float
        1 for the logistic and Poisson families, and otherwise Pearson's estimate.
    """

    def __init__(
        self, statistics: GLMStatistics, loss: Loss, has_intercept: bool, weight_type: str | None
    ) -> None:
        self.statistics, self.loss, self.has_intercept = statistics, loss, has_intercept
        is_tweedie = isinstance(loss, DevianceLoss) and not isinstance(loss, LogisticLoss)
        self.power: float | None = getattr(loss, "power") if is_tweedie else None  # noqa: B009
        self._has_log_link = is_tweedie and not isinstance(loss.link, IdentityLink)
        loadings, has_precisions = statistics.loadings, weight_type != "frequency"
        self._logit_count = max(len(loadings) - 1, 1)
        column_norms = np.zeros(len(statistics.column_mask))
        column_norms[statistics.column_mask] = statistics.column_norms
        maps = loadings[0] if len(loadings) == 1 else loadings
        self.fit = WhitenedFit(
            statistics.origin,
            (maps[..., :-1, :], maps[..., -1, :]),
            column_norms[: len(statistics.origin)],
            has_precisions,
            float(statistics.row_count if has_precisions else statistics.total_weight),
        )
        self.has_known_dispersion = self.power in (None, 1)
        self.dispersion = 1.0
        if not self.has_known_dispersion:
            self.dispersion = statistics.pearson_chi2 / self.fit.df_resid

    @np.errstate(all="ignore")
    def compute_scores(self, rows: Rows) -> tuple[Scores, np.ndarray, Summaries]:
        """Return the scores, the linear predictor, and the totals for `check_totals`."""
        (X, y, weights, offset), parameters = rows, self.statistics.parameters
        predictor = X.compute_product(parameters[:, :-1].T, self.fit.origin, parameters[:, -1])
        if is_scalar := len(parameters) == 1:
            predictor = predictor[:, 0]
        if offset is not None:
            predictor = predictor + offset
        loss = self.loss
        if isinstance(loss, DevianceLoss):
            loss = replace(loss, uses_fisher=True)
        gradient, curvatures = loss.compute_gradient_hessian(y, predictor)
        multipliers = np.negative(gradient.T, order="C").reshape(len(parameters), -1)
        total = _apply_weights(loss.compute_value(y, predictor), weights).sum()
        scores = Scores(
            *(self.fit, X, _apply_weights(multipliers, weights), weights),
            _apply_weights(curvatures, weights) if is_scalar else None,
        )
        weight = sum_weights(weights, X.row_count)
        return scores, predictor, Summaries((weight, 2 * total))

    def check_totals(self, totals: Summaries) -> None:
        """Raise ValueError unless the weight and deviance in `totals` are those of the fit."""
        (weight, deviance), statistics = totals.parts, self.statistics
        tolerance = 1e-5 * statistics.deviance + 1e-9 * (statistics.null_deviance + weight)
        is_same_weight = math.isclose(weight, statistics.total_weight, rel_tol=1e-6)
        if not (is_same_weight and abs(deviance - statistics.deviance) <= tolerance):
            raise ValueError(f"{DATA_MISMATCH_MESSAGE} Pass any offset too.")

    def reduce_rows(
        self,
        options: CovarianceOptions,
        rows: Rows,
        groupings: list[Grouping] | None,
        start: int | None,
    ) -> Summaries:
        """Return the totals, the saturated log-likelihood, and for a robust covariance the result
        of `reduce_scores` and the whitened observed minus expected information, or None."""
        if options.needs_leverages and isinstance(self.loss, MultinomialLoss):
            raise ValueError(f"cov_type={options.cov_type!r} needs two classes; use 'HC1'.")
        scores, predictor, totals = self.compute_scores(rows)
        if not np.isfinite(totals.parts[1]):
            self.check_totals(totals)
        sums = information = None
        if options.cov_type != "nonrobust":
            information = self._sum_excess_information(scores, predictor)
            sums = reduce_scores(scores, options, groupings, start=start)
        return Summaries((totals, self._sum_saturated_likelihood(*rows[1:3]), sums, information))

    def _sum_excess_information(self, scores: Scores, predictor: np.ndarray) -> np.ndarray | None:
        """A sandwich needs the observed information, which differs unless the link is canonical."""
        if self.power in (None, 1 if self._has_log_link else 0):
            return None
        assert self.power is not None
        excess = scores.multipliers * (
            self.power - 1 if self._has_log_link else self.power / predictor
        )
        positive, negative = (
            scores._replace(multipliers=np.sqrt(np.maximum(part, 0))).sum_outer_products()
            for part in (excess, -excess)
        )
        return positive - negative

    @np.errstate(all="ignore")
    def _sum_saturated_likelihood(self, y: np.ndarray, weights: np.ndarray | None) -> float:
        """Return the log-likelihood at a mean of y, or NaN for a family without a closed form."""
        if self.power is None:
            return 0.0
        if self.power == 1:
            terms = special.xlogy(y, y) - y - special.gammaln(y + 1)
            return _apply_weights(terms, weights).sum()
        if self.power not in _FAMILY_NAMES:
            return math.nan
        shapes, counts = 1 / self._get_likelihood_dispersion(), weights
        if weights is not None and self.fit.has_precision_weights:
            shapes, counts = weights * shapes, np.sign(weights)
        if self.power == 2:
            terms = shapes * (np.log(shapes) - 1) - special.gammaln(shapes) - np.log(y)
        else:
            log_variances = 3 * np.log(y) if self.power else np.zeros(len(y))
            terms = (np.log(shapes / (2 * math.pi)) - log_variances) / 2
        return _apply_weights(terms, counts).sum()

    def _get_likelihood_dispersion(self) -> np.float64:
        """A linear model uses the maximum-likelihood variance, to agree with least squares."""
        is_linear = self.power == 0 and not self._has_log_link
        return np.float64(
            self.statistics.deviance / self.fit.row_count if is_linear else self.dispersion
        )

    def _convert_parameters(self, values: np.ndarray) -> np.ndarray:
        """Map (k, d + 1, m) fitted parameters to the (p, m) reported ones, class after class."""
        if len(values) > 1:
            values = values[1:] - values[0]
        coef = values[:, :-1]
        if self.has_intercept:
            coef = np.concatenate([(values[:, -1] - self.fit.origin @ coef)[:, None], coef], axis=1)
        return coef.reshape(len(coef) * coef.shape[1], values.shape[2])

    def _compute_null_space(self) -> NullSpace:
        statistics, d = self.statistics, len(self.fit.origin)
        mask, rank = statistics.column_mask[:d], len(statistics.gram_factor) // self._logit_count
        if rank == d:
            return NullSpace(*np.empty((2, self._logit_count * (d + self.has_intercept), 0)))
        gram_factor = np.zeros((len(statistics.gram_factor), d))
        gram_factor[:, mask] = statistics.gram_factor[:, : mask.sum()] * self.fit.column_norms[mask]
        null_space = invert_gram_factor(gram_factor, rank)[1]
        if self.has_intercept:
            mean = statistics.origin + statistics.mean_offset
            null_space = null_space.transform(np.vstack([-mean, np.eye(d)]))
            null_space.errors[0] += (
                1e-7
                * abs(null_space.basis[1:] * mask[:, None]).T
                @ (self.fit.column_norms / math.sqrt(statistics.total_weight))
            )
        return NullSpace(*(np.kron(np.eye(self._logit_count), part) for part in null_space))

    @np.errstate(all="ignore")
    def build_summary(
        self,
        names: list[str],
        terms: Terms,
        classes: list[str],
        confidence: float,
        cov_type: str,
        sums: Summaries | None,
    ) -> GLMSummary:
        """Return the summary, given any total of `reduce_rows`. `names` include any intercept."""
        statistics, fit = self.statistics, self.fit
        scale, matrices, cluster_counts = math.sqrt(self.dispersion), None, tuple[int, ...]()
        saturated = 0.0 if self.power is None else math.nan
        if sums is not None:
            totals, saturated, score_sums, information = sums.parts
            self.check_totals(totals)
            if score_sums is not None:
                counts = fit.row_count, fit.row_count - fit.df_resid
                matrix, _, cluster_counts = compute_sandwich(score_sums, cov_type, *counts)
                if information is not None:
                    inverse = np.linalg.inv(np.eye(len(matrix)) + information)
                    matrix = inverse @ matrix @ inverse
                scale, matrices = 1.0, matrix[None]
        if len(classes) > 2:
            starts = range(0, self._logit_count * len(names), len(names))
            terms = {key: [s + j for s in starts for j in terms[key]] for key in terms}
            names = [f"{label}: {name}" for label in classes[1:] for name in names]
        loadings, null_space = (
            self._convert_parameters(statistics.loadings),
            self._compute_null_space(),
        )
        factors = CovarianceFactors(loadings, np.array([scale]), matrices, null_space)
        coef = self._convert_parameters(statistics.parameters[..., None]).T.copy()
        log_likelihood = saturated - statistics.deviance / 2 / self._get_likelihood_dispersion()
        family, link = "Multinomial" if len(classes) > 2 else "Logistic", "logit"
        if self.power is not None:
            family = _FAMILY_NAMES.get(self.power, f"Tweedie({self.power:g})")  # type: ignore[call-overload]
            link = "log" if self._has_log_link else "identity"
        return GLMSummary(
            names=names,
            **compute_t_tests(coef[0], factors.compute_std_errors()[0], math.inf, confidence),
            family=family,
            link=link,
            deviance=statistics.deviance,
            null_deviance=statistics.null_deviance,
            dispersion=self.dispersion,
            log_likelihood=log_likelihood,
            aic=2 * (fit.n_parameters - log_likelihood),
            bic=math.log(fit.row_count) * fit.n_parameters - 2 * log_likelihood,
            estimable=null_space.find_estimable(),
            n_observations=fit.row_count,
            df_model=fit.n_parameters - self._logit_count * self.has_intercept,
            df_resid=fit.row_count - fit.n_parameters,
            confidence=confidence,
            cov_type=cov_type,
            n_clusters=cluster_counts,
            _terms=terms,
            _factors=factors,
        )


def _apply_weights(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return ``values * weights``, which is 0 for a weight of 0 even if the value is not finite."""
    return values if weights is None else np.where(weights > 0, values * weights, 0.0)
