"""Least squares with absorbed effects, by the Frisch-Waugh-Lovell theorem.

The coefficients are those of the *within* columns: the residuals of X and y after a fit of the
effects alone. After the `Cells` are known, one pass sums the columns by level, which determines
their effects, and one computes the moments of the within columns. Rows in memory are one batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml._data.groups import Grouping
from fastml._data.labels import encode_labels
from fastml._errors import warn_caller
from fastml._kernels.linear.effects import exclude_level_rows, subtract_effects
from fastml._linalg.rounding import ARITHMETIC_ERROR, EPS
from fastml._matrix import (
    ComputedColumns,
    DenseMatrix,
    DesignMatrix,
    Selection,
    compute_row_norms,
    make_readonly,
)
from fastml._matrix.base import Arguments
from fastml._matrix.parts import make_dtype_with_epsilon
from fastml._matrix.weights import find_max_weight_row, select_optional, sum_weights
from fastml.moments import FactoredMoments
from fastml.moments.factoring import compute_factored_moments
from fastml.moments.keyed import KeyedRows, KeyedSums
from fastml.moments.summaries import Summaries
from fastml.regression.linear import LinearFit, fit_linear_from_matrix
from fastml.solvers.effects import (
    MAX_DENSE_LEVELS,
    TOLERANCE,
    EffectSystem,
    LevelGram,
    LevelSlots,
    compute_rank,
)

_MAX_PROJECTIONS = 4
_PROJECTION_ERROR = 100 * TOLERANCE  # of a within column, relative to the centered column
_ORIGIN_SAMPLE_SIZE = 32
_MAX_UNSCALED_NORM = 1e100


class LevelBatch(NamedTuple):
    """Rows of positive weight: X followed by `target_count` targets, and their levels."""

    Xy: DesignMatrix
    target_count: int
    weights: np.ndarray | None
    levels: LevelSlots


# Makes a pass: applies a picklable function to each batch, and adds the results.
type PassFunction = Callable[[Callable[[LevelBatch], Any]], Any]


class Cells(NamedTuple):
    """Groups of rows with the same levels, and their weights and row counts. None means 1."""

    levels: LevelSlots
    weights: np.ndarray | None
    counts: np.ndarray | None = None


@dataclass(frozen=True)
class Spread:
    """A total weight, each column's center, and its norm about that. ``a + b`` merges two."""

    weight: float
    center: np.ndarray
    norms: np.ndarray | float = 0.0

    @np.errstate(all="ignore")
    def __add__(self, other: "Spread") -> "Spread":
        if not (self.weight and other.weight):
            return self if self.weight else other
        fraction, step = other.weight / (self.weight + other.weight), other.center - self.center
        norms = np.hypot(np.hypot(self.norms, other.norms), step * (self.weight * fraction) ** 0.5)
        return Spread(self.weight + other.weight, self.center + fraction * step, norms)


def find_origin(Xy: DesignMatrix, weights: np.ndarray | None) -> Spread:
    """Return a weighted median of a sample of rows, so that a constant column becomes exactly 0."""
    sample = np.arange(0, Xy.row_count, Xy.row_count // _ORIGIN_SAMPLE_SIZE + 1)
    values = Xy.copy_finite_rows(rows := np.append(sample, find_max_weight_row(weights)))
    order = values.argsort(axis=0)
    totals = (np.ones(len(rows)) if weights is None else weights[rows])[order].cumsum(axis=0)
    columns = np.arange(Xy.column_count)
    median = values[order[(totals < totals[-1] / 2).sum(axis=0), columns], columns]
    return Spread(sum_weights(weights, Xy.row_count), median)


class SampleStatistics(TypedDict):
    """What inference needs about the singleton rows, which it excludes."""

    singleton_count: int
    singleton_log_weight: float
    is_singleton_level: np.ndarray | None  # the mask of the slots that have only such rows
    total_norm: np.ndarray  # (t,) of the centered y in the other rows


def find_kept_rows(
    sample: SampleStatistics, slots: np.ndarray, rows: range | None = None
) -> np.ndarray | None:
    """Return the mask of the `rows` (by default all) that are not singletons, or None for all."""
    if (mask := sample["is_singleton_level"]) is None:
        return None
    rows, mask = rows or range(slots.shape[1]), make_readonly(mask, bool)
    is_kept = np.ones(len(rows), bool)
    _threading.run_tasks(
        lambda start, stop: exclude_level_rows(slots, rows[start], mask, is_kept[start:stop]),
        len(is_kept),
        _threading.compute_task_size(len(is_kept), len(slots)),
    )
    return is_kept


def make_within_matrix(
    X: DesignMatrix,
    slots: np.ndarray,
    origin: np.ndarray,
    effects: np.ndarray,
    factors: np.ndarray | None = None,
) -> DesignMatrix:
    """Return ``(X - origin - effects) * factors``, computed in blocks whenever it is read."""
    scales = factors[:, None] if factors is not None and (factors != 1).any() else None

    def compute(selection: Selection) -> np.ndarray:
        if isinstance(selection, slice) and selection.step in (None, 1):
            block, block_slots, start = X.gather_rows(selection), slots, selection.start
        else:
            block, block_slots = X.select_rows(selection), np.ascontiguousarray(slots[:, selection])
            start = 0
        subtract_effects(block_slots, start, effects, columns := block.copy_transposed(origin))
        return (columns if scales is None else np.multiply(columns, scales, out=columns)).T

    row_ns = X.column_count * (1.0 + len(slots))
    matrix = DenseMatrix([ComputedColumns(compute, X.shape, row_ns=row_ns)])
    matrix.arguments = X.arguments
    return matrix


class WithinTransform(NamedTuple):
    """Column j of ``[X, y] - origin`` has the fitted effects ``column_effects[j]``."""

    origin: np.ndarray
    column_effects: np.ndarray
    is_absorbed: np.ndarray  # the mask of the columns that the effects explain exactly
    errors: np.ndarray  # a bound on the root mean square error of each within column
    rank: int  # of the indicators of all levels
    samples: dict[str, SampleStatistics]  # by weight type
    gram: LevelGram | None  # unless it has too many levels for leverages

    def transform_columns(self, X: DesignMatrix, slots: np.ndarray) -> DesignMatrix:
        """Return the lazy within columns of X, or of ``[X, y]``."""
        d = X.column_count
        parameters = self.origin[:d], self.column_effects[:d], ~self.is_absorbed[:d]
        return make_within_matrix(X, slots, *parameters)


class FixedEffectsFit(NamedTuple):
    """Predicts ``(X - origin) @ within.coef.T + prediction_at_origin``, plus the `effects`.

    Those have a row for each level and a column for each target, and a weighted mean of 0.
    """

    within: LinearFit
    origin: np.ndarray
    prediction_at_origin: np.ndarray
    effects: list[np.ndarray]
    transform: WithinTransform


def _describe_singletons(cells: Cells, gram: LevelGram, weight_type: str) -> SampleStatistics:
    """Find the rows that their own effect fits exactly. Repeated rows are not such."""
    (levels, weights, counts), mask, count, log_weight = cells, None, 0, 0.0
    if gram.level_weights.min() <= (1.0 if weights is None else weights.max()):
        is_removable = None if counts is None else counts == 1
        if weights is not None and weight_type == "frequency":
            is_removable = (weights == 1) & (is_removable is None or is_removable)
        rows, is_singleton_level = levels.find_singletons(is_removable)
        if count := len(rows):
            mask = is_singleton_level
            log_weight = 0.0 if weights is None else float(np.log(weights[rows]).sum())
    return {
        "singleton_count": count,
        "singleton_log_weight": log_weight,
        "is_singleton_level": mask,
        "total_norm": np.empty(0),
    }


def _compute_target_spread(
    origin: np.ndarray, sample: SampleStatistics, batch: LevelBatch
) -> Spread:
    """Return the spread of the targets in the rows that are not singletons."""
    n, d = batch.Xy.row_count, batch.Xy.column_count - batch.target_count
    targets = batch.Xy.slice_columns(d, len(origin))

    def reduce_rows(start: int, stop: int) -> Spread:
        values = targets.slice_rows(start, stop).copy_transposed(origin[d:])
        weights = select_optional(batch.weights, slice(start, stop))
        if (is_kept := find_kept_rows(sample, batch.levels.slots, range(start, stop))) is not None:
            weights = is_kept * (1.0 if weights is None else weights)
        total = sum_weights(weights, stop - start)
        mean = values.mean(axis=1) if weights is None else values @ (weights / (total or 1.0))
        values -= mean[:, None]
        if weights is not None:
            values *= np.sqrt(weights)
        return Spread(total, mean, compute_row_norms(values))

    task_size = _threading.compute_task_size(n, 2 * batch.target_count)
    return _threading.run_tasks(reduce_rows, n, task_size, Spread.__add__)


@dataclass(frozen=True)
class _LevelSums:
    """Each column's sum in each slot that occurs, its norm, machine epsilon and label."""

    sums: KeyedSums
    norms: np.ndarray
    eps: np.ndarray
    arguments: Arguments

    def __add__(self, other: "_LevelSums") -> "_LevelSums":
        norms, eps = np.hypot(self.norms, other.norms), np.maximum(self.eps, other.eps)
        return _LevelSums(self.sums + other.sums, norms, eps, self.arguments)


def _sum_levels(origin: np.ndarray, effects: np.ndarray | None, batch: LevelBatch) -> _LevelSums:
    """Sum the columns minus `origin` and any `effects`."""
    X, levels, labels = batch.Xy, batch.levels, None
    if effects is not None:
        X, origin = make_within_matrix(X, levels.slots, origin, effects), np.zeros(len(origin))
    if levels.offsets[-1] > levels.slots.size:  # the cost of a batch must not grow with all levels
        labels, codes = encode_labels(levels.slots.ravel(), levels.slots.size)
        levels = LevelSlots(codes.reshape(levels.slots.shape), labels.searchsorted(levels.offsets))
    sums, norms = levels.sum_columns(X, origin, batch.weights)
    if not np.isfinite(batch.Xy.diagnose_nonfinite(norms)).all() or not np.isfinite(sums).all():
        raise batch.Xy.make_magnitude_error(is_overflow=True, is_weighted=batch.weights is not None)
    codes = np.arange(sums.shape[1], dtype=np.int32)
    rows = KeyedRows(sums.T, [Grouping(codes if labels is None else labels, codes)])
    return _LevelSums(KeyedSums((rows,)), norms, batch.Xy.eps, batch.Xy.arguments)


def _add_effects(
    system: EffectSystem, level_sums: _LevelSums, columns: np.ndarray, effects: np.ndarray
) -> np.ndarray:
    """Add the solution for these `columns` to `effects`, and return each one's residual norm."""
    sums, norms = level_sums.sums.combine_pieces().values.T, level_sums.norms
    if sums.shape != effects.shape:
        raise ValueError("X changed between two passes of the fit: it has fewer absorbed levels.")
    return system.add_effects(sums, norms, columns, effects) * norms[columns]


def _reduce_within(
    origin: np.ndarray,
    effects: np.ndarray,
    factors: np.ndarray,
    samples: list[SampleStatistics],
    batch: LevelBatch,
) -> Summaries:
    """Return the moments of the within columns, and the spread of y for each of the `samples`."""
    within = make_within_matrix(batch.Xy, batch.levels.slots, origin, effects, factors)
    moments = compute_factored_moments(within, batch.weights, n_targets=batch.target_count)
    spreads = [_compute_target_spread(origin, sample, batch) for sample in samples]
    return Summaries((moments, *spreads))


def _fit_within_factor(
    factor: np.ndarray, eps: np.ndarray, moments: FactoredMoments, is_flat: bool, positive: bool
) -> LinearFit:
    """Fit the rows of the Gram `factor` of the within columns, of which X has the errors `eps`."""
    d, dtypes = len(eps), map(make_dtype_with_epsilon, eps)
    factor = np.pad(factor, [(0, max(d + 1 - len(factor), 0)), (0, 0)])  # which is never wide
    X = DenseMatrix([factor[:, j, None].view(dtype) for j, dtype in enumerate(dtypes)])
    y = factor[:, d] if is_flat else factor[:, d:]
    fit = fit_linear_from_matrix(X, y, 0.0, False, None, positive)
    if fit.evidence is not None:
        fit.evidence["weight"] = moments.weights.item()
        fit.evidence["weight_statistics"] = moments.weight_statistics
        fit.evidence["column_sums"] = None
    return fit


@_threading.limit_blas_threads()
def fit_fixed_effects(
    run_pass: PassFunction,
    cells: Cells,
    origin: np.ndarray,
    target_shape: tuple[int, ...],
    positive: bool,
) -> FixedEffectsFit:
    """Fit coefficients for X and an effect for each level.

    `origin` is a point near the rows of ``[X, y]``, and `target_shape` the shape of a row of y.
    """
    offsets, column_count = cells.levels.offsets, len(origin)
    d, slot_count = column_count - (target_shape or (1,))[0], int(offsets[-1])
    require_memory(
        8 * column_count * (3 * slot_count + 4 * d),
        f"absorbing {slot_count:,} effects from {column_count:,} columns",
        "list the categorical columns with many levels in absorb, or use fewer columns",
    )
    gram = cells.levels.compute_gram(cells.weights)
    system, total_weight = EffectSystem(gram), gram.level_weights[: offsets[1]].sum()
    weight_types = ("precision", "frequency")[: 1 + (cells.weights is not None)]
    samples = {kind: _describe_singletons(cells, gram, kind) for kind in weight_types}

    level_sums = run_pass(partial(_sum_levels, origin, None))
    norms, eps, columns = level_sums.norms, level_sums.eps, np.arange(column_count)
    effects, residuals = np.zeros((column_count, slot_count)), np.zeros(column_count)
    is_extreme = (norms > _MAX_UNSCALED_NORM) | (norms < 1 / _MAX_UNSCALED_NORM)
    factors = np.ldexp(1.0, -np.frexp(norms)[1].clip(-1000, 1000) * is_extreme)
    for remaining_count in reversed(range(_MAX_PROJECTIONS)):
        residuals[columns] = _add_effects(system, level_sums, columns, effects)
        reducer = partial(_reduce_within, origin, effects, factors, [*samples.values()])
        moments, *spreads = run_pass(reducer).parts
        factor = moments.about_zero().stack_roots() / factors
        within_norms = compute_row_norms(factor.T)
        # If little is left, it may be the error of ill-conditioned equations.
        is_small = (
            within_norms < (1e-4 if system.is_well_conditioned() else 1e-2) * level_sums.norms
        )
        columns = np.flatnonzero(is_small & (_PROJECTION_ERROR * norms < within_norms))
        if not (remaining_count and len(columns)):
            break
        level_sums = run_pass(partial(_sum_levels, origin, effects))
    residuals /= norms.clip(np.finfo(float).tiny)
    if residuals.max() > _PROJECTION_ERROR:
        example = DenseMatrix([origin[None]])
        example.arguments = level_sums.arguments
        column = example.describe_column(int(residuals.argmax()))
        warn_caller(
            f"The absorbed effects did not converge for {column}: "
            f"the relative gradient norm is {residuals.max():.2g}."
        )
    for sample, spread in zip(samples.values(), spreads, strict=True):
        sample["total_norm"] = spread.norms

    # A within column keeps the rounding errors of the raw one, by which the solver decides rank.
    errors = eps * np.hypot(ARITHMETIC_ERROR * norms, origin * np.sqrt(total_weight))
    errors += np.maximum(residuals / TOLERANCE, 1) * _PROJECTION_ERROR * norms
    factor[:, is_absorbed := within_norms <= errors] = 0.0
    within_eps = errors / np.where(is_absorbed, np.inf, ARITHMETIC_ERROR * within_norms)
    fit = _fit_within_factor(factor, within_eps[:d].clip(EPS), moments, not target_shape, positive)

    rank = compute_rank(cells.levels, system, is_weighted=cells.weights is not None)
    errors /= np.sqrt(total_weight)
    stored_gram = gram if len(system.scale) <= MAX_DENSE_LEVELS else None
    transform = WithinTransform(origin, effects, is_absorbed, errors, rank, samples, stored_gram)
    level_effects = np.split(
        effects[d:].T - effects[:d].T @ np.atleast_2d(fit.coef).T, offsets[1:-1]
    )
    shift = np.zeros(column_count - d)
    for values, totals in zip(
        level_effects, np.split(gram.level_weights, offsets[1:-1]), strict=True
    ):
        values -= (mean := totals / total_weight @ values)
        shift += mean
    return FixedEffectsFit(fit, origin[:d], origin[d:] + shift, level_effects, transform)
