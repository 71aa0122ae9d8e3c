"""The printable report of a factor model: its loadings, sampling adequacy and tests."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from fastml._markup import PrintableReports, Report, make_printable
from fastml._serialization import Versioned

from .discrepancies import Discrepancies
from .result import FactorResult

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class FactorSummary(PrintableReports, Versioned):
    """The result of `FactorAnalysis.summary`, for standardized columns. Print it for a table.

    A constant column has NaN entries, and counts in no total or test. The tests and the KMO
    measures are NaN if the correlation matrix is singular.

    Attributes
    ----------
    names : list of d str
    loadings : (d, k) array
        `components_` over each column's standard deviation, after any rotation.
    communalities, uniquenesses : (d,) arrays
        The fractions of each column's variance that the factors and the noise account for.
    factor_variance, factor_variance_ratio : (k,) arrays
        Each factor's part of the sum of the communalities, and that over the number of columns.
    factor_correlation : (k, k) array
    kmo : float
        The Kaiser-Meyer-Olkin measure of sampling adequacy.
    column_kmo : (d,) array
    bartlett_statistic, bartlett_df, bartlett_p_value : float
        Bartlett's chi-squared test that the columns are uncorrelated.
    fit_statistic, fit_df, fit_p_value : float
        The likelihood-ratio test that k factors suffice, with Bartlett's correction. The p-value
        is NaN unless `fit_df` is positive.
    n_observations : float
        The number of rows; with weights, their total if they are integers, else Kish's number.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import FactorAnalysis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100_000, 1)) * [3, 2, 1] + rng.normal(size=(100_000, 3))
    >>> FactorAnalysis(1).fit(X).summary().communalities.round(1)
    array([0.9, 0.8, 0.5])
    """

    names: list[str]
    loadings: np.ndarray
    communalities: np.ndarray
    uniquenesses: np.ndarray
    factor_variance: np.ndarray
    factor_variance_ratio: np.ndarray
    factor_correlation: np.ndarray
    kmo: float
    column_kmo: np.ndarray
    bartlett_statistic: float
    bartlett_df: int
    bartlett_p_value: float
    fit_statistic: float
    fit_df: int
    fit_p_value: float
    n_observations: float

    def to_frame(self) -> "DataFrame":
        """Return a pandas table with a row for each column of X."""
        import pandas as pd  # optional

        return pd.DataFrame(self._get_columns(), pd.Index(self.names, name="column"))

    def _list_factor_names(self) -> list[str]:
        return [f"factor{j}" for j in range(len(self.factor_variance))]

    def _get_columns(self) -> dict[str, np.ndarray]:
        return dict(zip(self._list_factor_names(), self.loadings.T, strict=True)) | {
            "communality": self.communalities,
            "uniqueness": self.uniquenesses,
            "kmo": self.column_kmo,
        }

    def _build_reports(self, separator: str) -> list[Report]:
        notes = [
            f"{self.n_observations:.12g} observations; KMO {self.kmo:.3f}",
            f"Bartlett's test of sphericity: chi2({self.bartlett_df}) = "
            f"{self.bartlett_statistic:.5g}, p = {self.bartlett_p_value:.3g}",
            f"Test that the factors suffice: chi2({self.fit_df}) = "
            f"{self.fit_statistic:.5g}, p = {self.fit_p_value:.3g}",
        ]
        factor_names, ratios = self._list_factor_names(), self.factor_variance_ratio
        columns = {"variance": self.factor_variance, "ratio": ratios, "cumulative": ratios.cumsum()}
        if not np.allclose(self.factor_correlation, np.eye(len(ratios))):
            labels = (f"correlation{j}" for j in range(len(ratios)))
            columns |= zip(labels, self.factor_correlation, strict=True)
        return [
            Report("Standardized loadings", _format_rows(self.names, self._get_columns()), []),
            Report("Factors", _format_rows(factor_names, columns), notes),
        ]


def _format_rows(names: list[str], columns: dict[str, np.ndarray]) -> list[list[str]]:
    rows = zip(names, *columns.values(), strict=True)
    return [["", *columns]] + [
        [make_printable(name), *(f"{value:z.3f}" for value in values)] for name, *values in rows
    ]


def _compute_chi2_test(discrepancy: float, factor: float, df: int) -> tuple[float, int, float]:
    statistic = float(np.maximum(discrepancy, 0) * factor) if factor > 0 else np.nan
    return statistic, df, float(special.chdtrc(df, statistic)) if df > 0 else np.nan


def build_factor_summary(
    result: FactorResult, discrepancies: Discrepancies, names: list[str]
) -> FactorSummary:
    """Return the summary of `result`, whose columns have `names`."""
    is_varying, row_count = discrepancies.is_varying, discrepancies.row_count
    d, k = len(discrepancies.correlation), len(result.components)
    common_variances = np.square(result.unrotated).sum(axis=0)
    variances = np.where(is_varying, common_variances + result.noise_variance, np.nan)
    loadings = (result.components / np.sqrt(variances)).T
    factor_correlation = result.rotation.T @ result.rotation
    factor_variance = (loadings * (loadings @ factor_correlation))[is_varying].sum(axis=0)
    scales = np.sqrt(discrepancies.precision.diagonal())
    squares = np.square(
        [discrepancies.correlation, discrepancies.precision / scales / scales[:, None]]
    )
    correlation_sums, partial_sums = (squares * (1 - np.eye(d))).sum(axis=1)
    column_kmo = np.full(len(names), np.nan)
    with np.errstate(invalid="ignore"):  # for a column that is uncorrelated with all others
        column_kmo[is_varying] = correlation_sums / (correlation_sums + partial_sums)
        kmo = correlation_sums.sum() / (correlation_sums + partial_sums).sum()
    factor = row_count - 1 - (2 * d + 5) / 6
    return FactorSummary(
        names,
        loadings,
        common_variances / variances,
        result.noise_variance / variances,
        factor_variance,
        factor_variance / max(d, 1),
        factor_correlation,
        float(kmo),
        column_kmo,
        *_compute_chi2_test(discrepancies.independence, factor, d * (d - 1) // 2),
        *_compute_chi2_test(discrepancies.model, factor - 2 * k / 3, ((d - k) ** 2 - d - k) // 2),
        row_count,
    )
