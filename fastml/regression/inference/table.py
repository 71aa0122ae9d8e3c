"""What the summaries of all models share: tests of coefficients, and their output formats."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from scipy import special

from fastml._data import ArrayLike
from fastml._markup import PrintableReports, Report, make_printable
from fastml._serialization import Versioned
from fastml.regression.inference.covariance import stack_bounds
from fastml.regression.inference.factors import CovarianceFactors

if TYPE_CHECKING:
    from pandas import DataFrame

type TargetValues = np.ndarray  # one value per target; a NumPy scalar if y is 1-D
type TargetIndex = int | tuple[()]
type Terms = dict[str, list[int]]
type Contrast = str | Mapping[str, float]


@dataclass(frozen=True, eq=False)
class WaldTest(Versioned):
    """The result of a summary's `wald_test`. With a 2-D y, each target has its own test.

    Attributes
    ----------
    statistic, p_value : float
        F, or chi-squared if `df_denom` is infinite. NaN if the covariance of the contrasts is not
        positive definite, as with fewer clusters than contrasts.
    df_num : int
        The number of independent contrasts.
    df_denom : float

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> LinearRegression().fit([[0], [1], [1]], [0, 1, 2]).summary().wald_test("x0")
    F(1, 1) = 3, p = 0.333
    """

    statistic: TargetValues
    p_value: TargetValues
    df_num: int
    df_denom: float

    def __repr__(self) -> str:
        is_chi2 = np.isinf(self.df_denom)
        name = f"chi2({self.df_num})" if is_chi2 else f"F({self.df_num}, {self.df_denom:.12g})"
        pairs = zip(np.ravel(self.statistic), np.ravel(self.p_value), strict=True)
        return "\n".join(f"{name} = {value:.5g}, p = {p_value:.3g}" for value, p_value in pairs)


class CoefficientTests(TypedDict):
    """The fields of a summary that are the columns of its table."""

    coef: np.ndarray
    std_errors: np.ndarray
    t_values: np.ndarray
    p_values: np.ndarray
    conf_int: np.ndarray


def compute_t_tests(
    coef: np.ndarray, std_errors: np.ndarray, df: float, confidence: float
) -> CoefficientTests:
    """Return the columns of the table for `coef`. An infinite `df` gives z tests."""
    t_values = coef / std_errors
    return {
        "coef": coef,
        "std_errors": std_errors,
        "t_values": t_values,
        "p_values": 2 * special.stdtr(df, -np.abs(t_values)),
        "conf_int": stack_bounds(coef, -special.stdtrit(df, (1 - confidence) / 2) * std_errors),
    }


class _TableFields:
    """The fields of every summary. It is no dataclass, so that each declares their order."""

    names: list[str]
    coef: np.ndarray
    std_errors: np.ndarray
    t_values: np.ndarray
    p_values: np.ndarray
    conf_int: np.ndarray
    estimable: np.ndarray
    n_observations: float
    df_resid: float
    confidence: float
    cov_type: str


@dataclass(frozen=True, eq=False, repr=False)
class CoefficientTable(_TableFields, PrintableReports, Versioned):
    """The base of the summaries."""

    n_clusters: tuple[int, ...] = field(default=(), kw_only=True)
    _terms: Terms | None = field(default=None, kw_only=True)
    _factors: CovarianceFactors | None = field(default=None, kw_only=True)

    def _get_title(self) -> str:
        raise NotImplementedError

    def _list_measures(self, index: TargetIndex) -> list[str]:
        """Return the lines below the table."""
        raise NotImplementedError

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {}

    def _get_factors(self) -> CovarianceFactors:
        if self._factors is None:
            raise AttributeError(
                "This summary has no covariance: fastml 0.1.0 stored it, or its model has too "
                "many levels for a matrix of all pairs of parameters."
            )
        return self._factors

    @property
    def df_test(self) -> float:
        """The degrees of freedom of the tests: `df_resid`, or the smaller cluster count minus 1."""
        return min(self.n_clusters) - 1.0 if self.n_clusters else self.df_resid

    @property
    def covariance(self) -> np.ndarray:
        """The (p, p) covariance of `coef`, of the type `cov_type`."""
        covariances = self._get_factors().compute_covariances()
        return covariances[0] if self.coef.ndim == 1 else covariances

    def wald_test(
        self, contrasts: Contrast | Sequence[Contrast] | ArrayLike, values: ArrayLike = 0.0
    ) -> WaldTest:
        """Test jointly that ``contrasts @ coef == values``.

        Parameters
        ----------
        contrasts : str, dict, list of those, or (m, p) array
            The name of a parameter, or of a categorical column for all its levels; or the factor
            of each parameter, such as ``{"a": 1, "b": -1}``.
        values : float or (m,) array, default=0.0

        Returns
        -------
        WaldTest
        """
        matrix = self._build_contrast_matrix(contrasts)
        values = np.asarray(values, np.float64)
        if values.shape not in ((), (len(matrix),)) or not np.isfinite(values).all():
            raise ValueError(f"values must be one finite number or {len(matrix)}, got {values}.")
        factors = self._get_factors().transform(matrix)
        if not (estimable := factors.null_space.find_estimable()).all():
            raise ValueError(
                f"Row {estimable.argmin()} of contrasts is not estimable: the columns are "
                "dependent, so the data does not determine its value."
            )
        with np.errstate(all="ignore"):
            deviations = np.atleast_2d(self.coef) @ matrix.T - values
            statistics, rank = factors.compute_wald_statistics(deviations)
        if rank < len(matrix) and values.any():
            _check_consistent(matrix, np.broadcast_to(values, len(matrix)))
        if np.isinf(self.df_test):
            p_values = special.chdtrc(rank, statistics)
        else:
            p_values = special.fdtrc(rank, self.df_test, statistics := statistics / rank)
        index = 0 if self.coef.ndim == 1 else slice(None)
        return WaldTest(statistics[index], p_values[index], rank, self.df_test)

    def _find_parameters(self, name: str) -> list[int]:
        terms = self._terms or {}
        indices = [j for j, other in enumerate(self.names) if other == name]
        if len(indices) > 1:
            raise ValueError(f"{len(indices)} parameters are named {name!r}; pass a matrix.")
        if indices := indices or terms.get(name, []):
            return indices
        similar = difflib.get_close_matches(str(name), [*terms, *self.names], 1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        raise ValueError(f"contrasts names {name!r}, which is no parameter or term.{hint}")

    def _build_contrast_matrix(self, contrasts: Any) -> np.ndarray:
        p = len(self.names)
        items: Any = [contrasts] if isinstance(contrasts, str | Mapping) else contrasts
        if np.ndim(items) == 1 and all(isinstance(item, str | Mapping) for item in items):
            rows: list[dict[int, float]] = []
            for item in items:
                if isinstance(item, str):
                    rows += [{j: 1.0} for j in self._find_parameters(item)]
                    continue
                rows.append({})
                for name, factor in item.items():
                    if len(indices := self._find_parameters(name)) > 1:
                        raise ValueError(f"{name!r} has {len(indices)} parameters; name one.")
                    rows[-1][indices[0]] = factor
            matrix = np.zeros((len(rows), p))
            for target, row in zip(matrix, rows, strict=True):
                target[list(row)] = list(row.values())
        else:
            matrix = np.array(contrasts, np.float64, ndmin=2)
        if matrix.ndim != 2 or matrix.shape[1] != p:
            raise ValueError(
                f"contrasts must have a column for each of the {p} names, any intercept included, "
                f"got shape {matrix.shape}."
            )
        if not (np.isfinite(matrix).all() and matrix.any()):
            raise ValueError(f"contrasts must be finite and not all 0, got {matrix.tolist()}.")
        return matrix

    def _compute_variance_inflation(self) -> dict[str, float]:
        terms = self._terms or {}
        has_intercept = not any(0 in indices for indices in terms.values())
        factors = self._get_factors().compute_inflation_factors([*terms.values()], has_intercept)
        return dict(zip(terms, factors, strict=True))

    def to_frame(self) -> "DataFrame":
        """Return a pandas table with a row for each parameter, and for each target of a 2-D y."""
        import pandas as pd  # optional

        columns = {
            "coef": self.coef,
            "std_error": self.std_errors,
            self._get_statistic_name(): self.t_values,
            "p_value": self.p_values,
            "lower": self.conf_int[..., 0],
            "upper": self.conf_int[..., 1],
        } | self._get_extra_columns()
        index = pd.Index(self.names, name="parameter")
        if self.coef.ndim == 2:
            index = pd.MultiIndex.from_product(
                [pd.RangeIndex(len(self.coef), name="target"), index]
            )
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def _get_statistic_name(self) -> str:
        return "z" if np.isinf(self.df_test) else "t"

    def _build_reports(self, separator: str) -> list[Report]:
        if self.coef.ndim == 1:
            return [self._build_report((), "")]
        return [self._build_report(k, f"Target {k}{separator}") for k in range(len(self.coef))]

    def _build_report(self, index: TargetIndex, prefix: str) -> Report:
        tail_percent, extra = (
            50 * (1 - self.confidence),
            dict([*self._get_extra_columns().items()][:1]),
        )
        header = ["", "coef", "std error", self._get_statistic_name(), "p"]
        header += [f"{tail_percent:g}%", f"{100 - tail_percent:g}%"]
        rows = [header + [name.replace("_", " ") for name in extra]]
        columns = self.coef, self.std_errors, self.t_values, self.p_values, self.conf_int
        numbers = np.column_stack([values[index] for values in (*columns, *extra.values())])
        for name, values, estimable in zip(self.names, numbers, self.estimable, strict=True):
            cells = list(map(format, values, [".6g", ".5g", ".4g", ".3g", ".5g", ".5g", ".5g"]))
            cells[1:] = cells[1:] if estimable else "*" * (len(cells) - 1)
            rows.append([make_printable(name), *cells])
        errors = f"{self.cov_type} standard errors"
        if self.n_clusters:
            errors = f"standard errors from {' and '.join(map(str, self.n_clusters))} clusters"
        notes = self._list_measures(index)
        if dropped_count := getattr(self, "n_dropped", 0):
            notes.append(f"Rows dropped for missing values: {dropped_count}")
        if not self.estimable.all():
            notes.append("* Not estimable: the columns are dependent, so other values fit as well.")
        if len(self.n_clusters) == 2 and np.isnan(self.std_errors[index][self.estimable]).any():
            notes.append("nan: The two-way variance is negative. Cluster in one way.")
        title = f"{prefix}{self._get_title()} on {self.n_observations:.12g} rows, {errors}"
        return Report(title, rows, notes)


def _check_consistent(matrix: np.ndarray, values: np.ndarray) -> None:
    """Raise ValueError unless some coefficients satisfy all the dependent contrasts."""
    residuals = matrix @ np.linalg.lstsq(matrix, values)[0] - values
    if np.abs(residuals).max() > 1e-8 * np.abs(values).max():
        raise ValueError(f"The rows of contrasts are dependent, and contradict values={values}.")
