"""Inference for the coefficients of a fit with absorbed effects."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from fastml import _threading
from fastml._data.groups import Grouping
from fastml._data.labels import encode_labels
from fastml._data.schema.absorbed import select_levels
from fastml._data.sources import Batch
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._matrix.weights import select_optional
from fastml.moments.keyed import KeyedRows, KeyedSums
from fastml.moments.summaries import Summaries
from fastml.regression.fixed_effects import (
    LevelBatch,
    WithinTransform,
    find_kept_rows,
    make_within_matrix,
)
from fastml.regression.inference.covariance import CoefficientCovariance
from fastml.regression.inference.influence import Influence, compute_influence
from fastml.regression.inference.residuals import check_residuals, compute_scaled_residuals
from fastml.regression.inference.sandwich import (
    DATA_MISMATCH_MESSAGE,
    CovarianceOptions,
    Sandwich,
    compute_sandwich,
    reduce_scores,
)
from fastml.regression.inference.scores import Scores
from fastml.regression.inference.summary import RegressionSummary
from fastml.regression.inference.table import TargetIndex, TargetValues
from fastml.solvers.effects import MAX_DENSE_LEVELS, EffectSystem, LevelSlots, compute_rank
from fastml.solvers.statistics import InferenceStatistics

_MAX_ERROR_RATIO = 100  # of the error of a within value to its root mean square


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FixedEffectsSummary(RegressionSummary):
    """The `RegressionSummary` of ``LinearRegression(absorb=...)``, which has no intercept.

    `r_squared` and the likelihood include the effects, and `f_statistic` tests the coefficients.
    Singleton rows count in neither `n_observations` nor `n_clusters`.

    Attributes
    ----------
    within_r_squared : float
        The fraction of the variance left by the effects that the other columns explain.
    df_absorbed : int
        The number of independent effects, without those of the singletons.
    n_singletons : int
        The number of rows that are alone in a level, once other such rows are removed.

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> X = [[0, 1], [0, 2], [0, 4], [1, 1], [1, 3], [2, 5]]
    >>> summary = LinearRegression(absorb=[0]).fit(X, [1, 2, 5, 7, 9, 0]).summary()
    >>> summary.df_absorbed, summary.n_singletons, summary.df_resid
    (2, 1, 2.0)
    """

    within_r_squared: TargetValues
    df_absorbed: int
    n_singletons: int

    def _get_title(self) -> str:
        return "Least squares with absorbed effects"

    def _list_measures(self, index: TargetIndex) -> list[str]:
        return [
            *super()._list_measures(index),
            f"Within R-squared {self.within_r_squared[index]:.4f}; "
            f"{self.df_absorbed} absorbed parameters, {self.n_singletons} singleton rows excluded",
        ]


class WithinCovariance(CoefficientCovariance):
    """The covariance of a fit to within columns, whose counts exclude the singleton rows."""

    _slots: np.ndarray  # of the rows whose leverages are computed

    def __init__(
        self, statistics: InferenceStatistics, transform: WithinTransform, weight_type: str | None
    ) -> None:
        super().__init__(statistics, weight_type, transform.rank)
        self.transform, self.weight_type = transform, weight_type or "precision"
        self.sample = transform.samples.get(self.weight_type, transform.samples["precision"])
        self.row_count -= self.sample["singleton_count"]
        self.log_precision_sum -= self.sample["singleton_log_weight"]
        self.df_absorbed = transform.rank - self.sample["singleton_count"]

    def require_leverages(self, feature: str) -> None:
        """Raise ValueError if there are too many levels for the leverages that `feature` needs."""
        if self.transform.gram is None:
            raise ValueError(
                f"{feature} needs leverages, which absorb computes only if the columns other than "
                f"the largest have at most {MAX_DENSE_LEVELS:,} levels together. HC0, HC1 and "
                "clustered errors have no such limit."
            )

    def _bind_levels(self, slots: np.ndarray) -> "WithinCovariance":
        fit = copy.copy(self)
        fit._slots = slots
        return fit

    def compute_leverages(self, X: DesignMatrix) -> np.ndarray:
        """Return the leverages of the within columns X, plus those of the effects."""
        assert self.transform.gram is not None
        effects = EffectSystem(self.transform.gram).compute_leverages(self._slots)
        return super().compute_leverages(X) + effects

    def compute_variances(self, X: DesignMatrix, slots: np.ndarray) -> np.ndarray:
        """Return the variance of each prediction over that of the noise; NaN unless estimable."""
        transform = self.transform
        variances = self._bind_levels(slots).compute_leverages(
            transform.transform_columns(X, slots)
        )
        if len(columns := np.flatnonzero(transform.is_absorbed[: X.column_count])):
            parameters = transform.origin[columns], transform.column_effects[columns]
            within = make_within_matrix(X.select_columns(columns), slots, *parameters)
            for rows in within.list_row_blocks():
                is_nonzero = (
                    abs(within.copy_rows(rows)) > _MAX_ERROR_RATIO * transform.errors[columns]
                )
                variances[rows][is_nonzero.any(axis=1)] = np.nan
        return variances

    def _compute_scores(self, batch: LevelBatch) -> tuple[Scores, Summaries]:
        """Return scores with a multiplier for each target, and the sums for `check_residuals`."""
        (Xy, target_count, weights, (slots, _)), n, d = batch, batch.Xy.row_count, len(self.origin)
        if (Xy.column_count, target_count) != (len(self.transform.origin), len(self.sigma)):
            raise ValueError(DATA_MISMATCH_MESSAGE)
        within, residuals = self.transform.transform_columns(Xy, slots), np.empty((target_count, n))

        def compute_rows(start: int, stop: int) -> Summaries:
            values, block_weights = (
                within.parts[0][start:stop],
                select_optional(weights, slice(start, stop)),
            )
            block = Batch(DenseMatrix([values[:, :d]]), values[:, d:], block_weights)
            residuals[:, start:stop], _, totals = compute_scaled_residuals(self, block)
            return totals

        task_size = _threading.compute_task_size(n, 4.0 * Xy.column_count, setup_ns=2e5)
        task_size = min(task_size, Xy.list_row_blocks()[0].stop)
        try:
            totals = _threading.run_tasks(compute_rows, n, task_size, Summaries.__add__)
        except ValueError:
            Xy.require_finite()  # which reports the column and row of the user's data
            raise
        within = self.transform.transform_columns(Xy.slice_columns(0, d), slots)
        return Scores(self._bind_levels(slots), within, residuals, weights, weights), totals

    def reduce_scores(
        self,
        options: CovarianceOptions,
        batch: LevelBatch,
        groupings: list[Grouping] | None,
        start: int | None,
    ) -> Summaries:
        """Return the sums for `compute_sandwiches`. `start` is as in `reduce_scores`."""
        scores, totals = self._compute_scores(batch)
        if options.cov_type == "nonrobust":
            return Summaries((totals, None))
        nesting: int | _Nesting | None = None
        is_kept = None
        if groupings or options.needs_leverages:  # a singleton has no cluster, and no residual
            is_kept = find_kept_rows(self.sample, batch.levels.slots)
        if is_kept is not None:
            weights = is_kept if batch.weights is None else is_kept * batch.weights
            scores = scores._replace(weights=weights, curvatures=weights)
        if groupings and start is None:
            nesting = self._count_nested_effects(batch.levels, groupings, is_kept)
        elif groupings:
            nesting = _Nesting.from_rows(batch.levels, groupings, is_kept)
        by_target = (scores._replace(multipliers=row[None]) for row in scores.multipliers)
        sums = (reduce_scores(target, options, groupings, start=start) for target in by_target)
        return Summaries((totals, nesting, *sums))

    def _count_nested_effects(
        self, levels: LevelSlots, clusters: list[Grouping], mask: np.ndarray | None
    ) -> int:
        """Return the number of effects, besides a constant, in the columns nested in clusters."""
        columns = _list_nested_columns(levels, clusters, mask)
        if len(columns) != 1:
            return _count_effects(_select_groupings(levels, columns, mask))
        start, stop = levels.offsets[columns[0] :][:2].tolist()
        is_singleton = self.sample["is_singleton_level"]
        return (
            stop - start - 1 - (0 if is_singleton is None else int(is_singleton[start:stop].sum()))
        )

    def compute_sandwiches(self, cov_type: str, sums: Summaries) -> list[Sandwich] | None:
        """Return each target's robust sandwich. Raise ValueError for other data than the fit's."""
        totals, nesting, *parts = sums.parts
        check_residuals(self, totals)
        # The factor G / (G - 1) already accounts for the effects that are nested in clusters.
        nested_count = nesting.count_effects() if isinstance(nesting, _Nesting) else nesting or 0
        parameter_count = self.rank + self.df_absorbed - nested_count
        counts = self.row_count, parameter_count
        return [compute_sandwich(part, cov_type, *counts) for part in parts] or None

    def compute_influence(self, batch: LevelBatch, *, is_single_target: bool) -> Influence:
        """Return the influence of the rows of `batch`, which must be all those of the fit."""
        scores, totals = self._compute_scores(batch)
        check_residuals(self, totals)
        model = self._bind_levels(batch.levels.slots)
        model.n_parameters += self.df_absorbed
        scores, sigma = scores._replace(fit=model), self.sigma / self.residual_scales
        return compute_influence(scores, sigma, is_single_target=is_single_target)

    def extend_summary(self, summary: RegressionSummary) -> FixedEffectsSummary:
        """Return the `summary` of the within fit, with the measures of the whole model."""
        values = {field.name: getattr(summary, field.name) for field in fields(summary)}
        with np.errstate(all="ignore"):
            unexplained = (self.statistics["residual_norm"] / self.sample["total_norm"]) ** 2
        unexplained = unexplained.reshape(np.shape(summary.r_squared))
        values |= {
            "within_r_squared": summary.r_squared,
            "r_squared": 1 - unexplained,
            "adjusted_r_squared": 1 - unexplained * (self.row_count - 1) / self.df_resid,
            "aic": summary.aic + 2 * self.df_absorbed,
            "bic": summary.bic + math.log(self.row_count) * self.df_absorbed,
        }
        return FixedEffectsSummary(
            **values, df_absorbed=self.df_absorbed, n_singletons=self.sample["singleton_count"]
        )


def _list_nested_columns(
    levels: LevelSlots, clusters: Sequence[Grouping], mask: np.ndarray | None = None
) -> list[int]:
    columns = range(len(levels.slots))
    return [j for j in columns if any(levels.is_nested(j, way.codes, mask) for way in clusters)]


def _select_groupings(
    levels: LevelSlots, columns: list[int], mask: np.ndarray | None
) -> list[Grouping]:
    """Return the rows in `mask` of these `columns`, with their slots as labels."""
    selected = (levels.slots[j, slice(None) if mask is None else mask] for j in columns)
    return [Grouping(*encode_labels(slots, len(slots))) for slots in selected]


def _count_effects(columns: Sequence[Grouping]) -> int:
    return compute_rank(LevelSlots.from_groupings(columns)) - 1 if columns else 0


@dataclass(frozen=True)
class _Nesting:
    """The absorbed `columns` that are nested in the clusters of each batch, and the distinct
    `combinations` of their slots followed by the clusters. ``a + b`` merges two."""

    columns: list[int]
    combinations: KeyedSums

    @classmethod
    def from_rows(
        cls, levels: LevelSlots, clusters: list[Grouping], mask: np.ndarray | None
    ) -> "_Nesting | None":
        """Return the nesting of the rows in `mask`, or None if there are none."""
        if mask is not None and not mask.any():
            return None
        if not (columns := _list_nested_columns(levels, clusters, mask)):
            return cls([], KeyedSums(()))
        groupings = _select_groupings(levels, columns, mask)
        groupings += [select_levels(way, mask) for way in clusters]
        return cls(columns, KeyedSums.from_rows(np.empty((len(groupings[0].codes), 0)), groupings))

    def _select_columns(self, columns: list[int]) -> KeyedSums:
        indices, start = [self.columns.index(j) for j in columns], len(self.columns)
        return KeyedSums(
            tuple(
                KeyedRows(values, [*(groupings[k] for k in indices), *groupings[start:]])
                for values, groupings in self.combinations.pieces
            )
        )

    def __add__(self, other: "_Nesting") -> "_Nesting":
        if not (columns := [j for j in self.columns if j in other.columns]):
            return _Nesting([], KeyedSums(()))
        return _Nesting(columns, self._select_columns(columns) + other._select_columns(columns))

    def count_effects(self) -> int:
        """Do `WithinCovariance._count_nested_effects` for all batches."""
        if not (count := len(self.columns)):
            return 0
        groupings = self.combinations.combine_pieces().groupings
        nested = _list_nested_columns(
            LevelSlots.from_groupings(groupings[:count]), groupings[count:]
        )
        return _count_effects([groupings[j] for j in nested])
