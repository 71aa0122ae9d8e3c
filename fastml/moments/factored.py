"""`FactoredMoments`: mergeable statistics with the accuracy of a QR, for single-pass input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from fastml._data import require_memory
from fastml._data.inputs import require_weight
from fastml._data.schema import ColumnMap
from fastml._errors import MagnitudeError
from fastml._kernels.linear.square import find_underflowed_column
from fastml._linalg import interruptible
from fastml._linalg.gram_factor import is_well_conditioned
from fastml._linalg.spectrum import (
    EPS,
    NULL_SINGULAR_RATIO,
    ProjectedGramFunction,
    compute_graded_factor,
)
from fastml._matrix import ClassMoments
from fastml._matrix.weight_statistics import WeightStatistics, merge_weight_statistics
from fastml._serialization import Versioned
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.moments.limits import NEGLIGIBLE_FRACTION

from .limits import MIN_MAGNITUDE, require_summable
from .summary import Moments, merge_means

# Up to this order, `fit` stores a d x d matrix from which `partial_fit` can continue.
MAX_STORED_ORDER = 512
# It is recomputed from X if X.T @ X has fewer than 8 significant digits in an eigenvalue.
MIN_STORED_EIGENVALUE = 1e-8
# Up to this many targets are processed together. Their cross products are never needed.
MAX_JOINT_TARGETS = 384
_LARGE_WEIGHT = 1e20  # below this total, squares of values within the limits cannot overflow
FEW_ROWS = 32  # copying this many rows is faster than setting up a pass


@dataclass(frozen=True, eq=False)
class FactoredMoments(Versioned):
    """The statistics that a model stores of its training rows. ``a + b`` merges two sets.

    The scatter about the class means is ``scatter + sum(R.T @ R for R in roots)``. Squaring
    loses small singular values, so only well-conditioned batches are added to `scatter`. Rows
    without labels form one class.

    Attributes
    ----------
    weights : ndarray of shape (k,)
    origins, offsets : ndarray of shape (k, d)
        As in `Moments`, for each class.
    count : int
        The number of rows of positive weight.
    eps : ndarray of shape (d,)
        The machine epsilon of each column's stored dtype.
    scatter : ndarray of shape (d, d), or None
    roots : tuple of ndarray of shape (m, d)
    classes : ndarray of shape (k,), or None
    centred : bool
        If false, the means are unknown and the scatter is taken about zero.
    weight_statistics : dict or None
        As in `Moments`, for all classes together.
    column_sums : ndarray of shape (d,), or None
        The weighted sums, if `centred` is false and they are known.
    n_separate_targets : int
        The number of last columns whose products with each other are not kept, to save memory.
    """

    weights: np.ndarray
    origins: np.ndarray
    offsets: np.ndarray
    count: int
    eps: np.ndarray
    scatter: np.ndarray | None = None
    roots: tuple[np.ndarray, ...] = ()
    classes: np.ndarray | None = None
    centred: bool = True
    weight_statistics: WeightStatistics | None = None
    column_sums: np.ndarray | None = None
    n_separate_targets: int = 0

    @staticmethod
    def of_moments(moments: Moments, eps: np.ndarray, centred: bool = True) -> "FactoredMoments":
        """Convert `moments` whose scatter was accurate enough for the model fitted to it."""
        means = np.array([moments.weight]), moments.origin[None], moments.offset[None]
        return FactoredMoments(
            *means,
            moments.count,
            eps,
            moments.scatter,
            centred=centred,
            weight_statistics=moments.weight_statistics,
            column_sums=moments.column_sums,
        )

    def root(self) -> np.ndarray:
        """Return a Gram factor R of the scatter, ``R.T @ R``. Raises ValueError on underflow."""
        root = self.stack_roots()
        column = find_underflowed_column(np.ascontiguousarray(root, np.float64), MIN_MAGNITUDE)
        if column >= 0:
            location = f"X, column {column} (y follows the last column)"
            max_abs = float(abs(root[:, column]).max())
            raise MagnitudeError.from_value(location, max_abs, is_overflow=False)
        return root

    def stack_roots(self) -> np.ndarray:
        """Return `root` without the check of its magnitude, for a subset of the rows."""
        require_weight(self.count)
        if self.scatter is None:
            return np.concatenate(self.roots) if self.roots else np.zeros((1, len(self.eps)))
        with configure_blas_threads(len(self.eps), SMALL_CHOLESKY):
            factor = compute_graded_factor(self.scatter)
        return np.concatenate([factor, *self.roots]) if self.roots else factor

    def class_moments(
        self, root: np.ndarray | None = None
    ) -> tuple[ClassMoments, ProjectedGramFunction]:
        """Return the moments, and a function that computes their projected Gram matrix."""
        d, factor = len(self.eps), self.root() if root is None else root
        require_memory(16 * d * d, f"a {d:,} x {d:,} matrix", "use fewer columns")

        def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
            return interruptible.compute_gram(factor @ basis)

        with configure_blas_threads(d):
            within = interruptible.compute_gram(factor)
        moments = ClassMoments(within, self.weights, self.origins, self.offsets, EPS)
        return moments, compute_projected_gram

    def moments(self, root: np.ndarray | None = None) -> tuple[Moments, ProjectedGramFunction]:
        """Return `class_moments` for rows without labels."""
        pooled, compute_projected_gram = self.class_moments(root)
        mean = self.origins[0], self.offsets[0]
        weight, statistics = self.weights.item(), self.weight_statistics
        moments = Moments(
            weight, self.count, *mean, pooled.within, EPS, statistics, self.column_sums
        )
        return moments, compute_projected_gram

    def about_zero(self) -> "FactoredMoments":
        """Return the uncentered statistics, for a model without an intercept."""
        if not self.centred:
            return self
        means, zeros = self.origins + self.offsets, np.zeros_like(self.origins)
        roots = (*self.roots, means * np.sqrt(self.weights)[:, None])
        return replace(
            self,
            origins=zeros,
            offsets=zeros,
            roots=roots,
            centred=False,
            column_sums=self.weights @ means,
        )

    def drop_underflow(self, norms: np.ndarray) -> "FactoredMoments":
        """Zero the values that underflow and are negligible in the `norms` of all rows."""
        limits = np.minimum(MIN_MAGNITUDE, NEGLIGIBLE_FRACTION * norms)
        origins, offsets, *roots = (
            np.where(np.abs(values) < limits, 0.0, values)
            for values in (self.origins, self.offsets, *self.roots)
        )
        return replace(self, origins=origins, offsets=offsets, roots=tuple(roots))

    def select_targets(self, n_features: int, targets: slice) -> "FactoredMoments":
        """Return the summary of the first `n_features` columns and a range of the others."""
        if n_features + targets.stop - targets.start == len(self.eps):
            return self
        columns = np.arange(n_features + targets.stop - targets.start)
        if targets.start:
            columns[n_features:] += targets.start
        return replace(
            self,
            origins=self.origins.take(columns, 1),
            offsets=self.offsets.take(columns, 1),
            eps=self.eps[columns],
            scatter=None if self.scatter is None else self.scatter[np.ix_(columns, columns)],
            roots=tuple(root.take(columns, 1) for root in self.roots),
            column_sums=None if self.column_sums is None else self.column_sums[columns],
            n_separate_targets=0,
        )

    def mapped(self, matrix: np.ndarray, shift: np.ndarray | float = 0.0) -> "FactoredMoments":
        """Return the statistics with the first columns replaced by ``columns @ matrix + shift``."""
        if not self.count:
            return FactoredMoments(
                *_make_empty_fields(len(self.eps) + matrix.shape[1] - len(matrix))
            )
        d, root = len(matrix), self.stack_roots()
        # With the mean as its last row, this factor determines the uncentered moments.
        augmented = np.concatenate([root[:, :d], (self.origins + self.offsets)[:, :d]])
        scales = np.array([1 / self.weights.item()] * len(root) + [1.0])
        transformed = augmented @ matrix
        transformed[-1] += shift
        # Zero the columns that canceled; otherwise their rounding errors would be fitted.
        magnitudes = np.sqrt(scales @ augmented**2) @ np.abs(matrix) + np.abs(shift)
        transformed[:, np.sqrt(scales @ transformed**2) <= NULL_SINGULAR_RATIO * magnitudes] = 0.0
        return replace(
            self,
            origins=np.hstack([transformed[-1:], self.origins[:, d:]]),
            offsets=np.hstack([np.zeros_like(transformed[-1:]), self.offsets[:, d:]]),
            eps=np.append([self.eps[:d].max()] * matrix.shape[1], self.eps[d:]),
            scatter=None,
            column_sums=None,
            roots=(np.hstack([transformed[:-1], root[:, d:]]),),
        )

    def map_columns(self, column_map: ColumnMap) -> "FactoredMoments":
        """Return the statistics with the first columns replaced by a sparse affine map of them."""
        from scipy.sparse import csr_array

        sources, targets, factors, shift, d = column_map
        kept = np.arange(len(self.eps) - d)
        sources, targets = np.append(sources, d + kept), np.append(targets, len(shift) + kept)
        shift = np.append(shift, np.zeros(len(kept)))
        transposed = csr_array(
            (np.append(factors, np.ones(len(kept))), (targets, sources)),
            shape=(len(shift), len(self.eps)),
        )

        def map_rows(rows: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray((transposed @ rows.T).T)

        scatter, roots, sums = self.scatter, self.roots, self.column_sums
        if scatter is not None and shift.any():  # only a factor keeps the new relation exact
            scatter, roots = None, (self.stack_roots(),) if self.count else ()
        eps = np.full(len(shift), EPS / 2)
        np.maximum.at(eps, targets, self.eps[sources])
        return replace(
            self,
            origins=map_rows(self.origins) + shift,
            offsets=map_rows(self.offsets),
            eps=eps,
            scatter=None if scatter is None else map_rows(map_rows(scatter).T),
            roots=tuple(map(map_rows, roots)),
            column_sums=None if sums is None else map_rows(sums),
        )

    def __add__(self, other: "FactoredMoments") -> "FactoredMoments":
        if len(self.eps) != len(other.eps):
            column_counts = f"{len(self.eps)} and {len(other.eps)}"
            raise ValueError(f"Cannot merge rows of {column_counts} columns, targets included.")
        a, b = self, other
        if a.centred != b.centred:
            a, b = a.about_zero(), b.about_zero()
        if a.classes is not None and b.classes is not None:
            classes = _merge_labels(a.classes, b.classes)
            a, b = a._expand_classes(classes), b._expand_classes(classes)
        if (total_weight := sum(a.weights.tolist()) + sum(b.weights.tolist())) > _LARGE_WEIGHT:
            max_abs = [np.abs(summary.stack_roots()).max() for summary in (a, b) if summary.count]
            difference = np.abs(a.origins - b.origins).max()
            require_summable(total_weight, max(difference, max(max_abs) / total_weight**0.5))
        weights, origins, offsets, differences, difference_weights = merge_means(
            (a.weights, a.origins, a.offsets), (b.weights, b.origins, b.offsets)
        )
        differences *= difference_weights**0.5
        n_separate_targets = max(a.n_separate_targets, b.n_separate_targets)
        scatters = [summary.scatter for summary in (a, b) if summary.scatter is not None]
        return FactoredMoments(
            weights,
            origins,
            offsets,
            a.count + b.count,
            np.maximum(a.eps, b.eps),
            sum(scatters[1:], scatters[0]) if scatters else None,
            compress_roots((*a.roots, *b.roots, *drop_zero_rows(differences)), n_separate_targets),
            a.classes,
            a.centred,
            merge_weight_statistics(a.weight_statistics, a.weights, b.weight_statistics, b.weights),
            None
            if a.column_sums is None or b.column_sums is None
            else a.column_sums + b.column_sums,
            n_separate_targets,
        )

    def _expand_classes(self, classes: np.ndarray) -> "FactoredMoments":
        """Return these statistics with weight zero for each of `classes` that they lack."""
        assert self.classes is not None
        if len(classes) == len(self.classes):
            return replace(self, classes=classes) if classes is not self.classes else self
        indices = classes.searchsorted(self.classes)
        weights, (origins, offsets) = (
            np.zeros(len(classes)),
            np.zeros((2, len(classes), len(self.eps))),
        )
        weights[indices], origins[indices], offsets[indices] = (
            self.weights,
            self.origins,
            self.offsets,
        )
        return replace(self, weights=weights, origins=origins, offsets=offsets, classes=classes)


def can_store_scatter(scatters: Sequence[np.ndarray]) -> bool:
    """Return True if `scatters` are small and accurate enough to store for `partial_fit`."""
    is_small = sum(scatter.size for scatter in scatters) <= MAX_STORED_ORDER**2
    return is_small and is_well_conditioned(sum(scatters[1:], scatters[0]), MIN_STORED_EIGENVALUE)


def _make_empty_fields(d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, np.ndarray]:
    return np.zeros(1), np.zeros((1, d)), np.zeros((1, d)), 0, np.full(d, EPS)


def drop_zero_rows(root: np.ndarray) -> tuple[np.ndarray, ...]:
    nonzero = root if len(root) == 1 else root[root.any(axis=1)]
    return (nonzero,) if np.count_nonzero(nonzero) else ()


def _merge_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if isinstance(first[0], str) != isinstance(second[0], str):  # NumPy would make both text
        raise TypeError(f"The labels mix text and numbers, such as {first[0]} and {second[0]}.")
    is_known = first.dtype == second.dtype and set(second.tolist()) <= set(first.tolist())
    return first if is_known else np.union1d(first, second)


def compress_roots(roots: tuple[np.ndarray, ...], target_count: int) -> tuple[np.ndarray, ...]:
    """Reduce `roots` to one triangular factor, if they have enough rows to justify a QR.

    The last `target_count` columns are only rotated, and one row holds their residual norms.
    """
    if not roots or sum(map(len, roots)) <= 3 * (d := roots[0].shape[1] - target_count) + FEW_ROWS:
        return roots
    stacked = np.concatenate(roots)
    with configure_blas_threads(d, SMALL_CHOLESKY):
        reflectors, blocks, _ = lapack.dgeqrt(min(d, 32), stacked[:, :d])
        if not target_count:
            return (np.triu(reflectors[:d]),)
        rotated = lapack.dgemqrt(reflectors, blocks, stacked[:, d:], trans="T")[0]
    scales = np.maximum(np.abs(rotated[d:]).max(axis=0), 1e-300)  # squares may underflow
    rotated[d] = scales * np.linalg.norm(rotated[d:] / scales, axis=0)
    return (np.hstack([np.triu(reflectors[: d + 1]), rotated[: d + 1]]),)


def split_targets(target_count: int, n_features: int) -> list[slice]:
    """Return ranges of targets to process together, so that memory is linear in `target_count`."""
    range_count = -(-target_count // max(n_features, MAX_JOINT_TARGETS))
    return [
        slice(k * target_count // range_count, (k + 1) * target_count // range_count)
        for k in range(range_count)
    ]
