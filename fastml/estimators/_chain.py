"""A sequence of `AffineStep`s, which is fitted from one summary of X and predicts with one map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastml._data import ArrayLike, MatrixLike, as_targets, as_weights
from fastml._data.schema import has_encoded_columns
from fastml._data.sources import Batch, BatchSource, BatchStatistics
from fastml._data.sparse import is_sparse
from fastml._data.targets import get_target_labels
from fastml._matrix import DesignMatrix, Selection
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.estimators._base import has_table_output
from fastml.estimators._steps import AffineStep, RegressionStep
from fastml.estimators._tables import TableMixin
from fastml.moments.affine import AffineMap, compute_accurate_moments
from fastml.moments.folds import select_weighted_rows
from fastml.moments.summaries import Summaries

# After one of these errors, the steps run one by one, which reports it or handles the input.
FALLBACK_ERRORS = (ValueError, TypeError, AttributeError, ArithmeticError, MemoryError)

_MAX_COLUMNS = 1024  # with more, an iterative solver may be cheaper than the scatter matrix
_FEW_COLUMNS = 64  # up to this, mapping the scatter matrix is cheaper than a call of each step
_HOOKS = ("fit", "fit_transform", "transform", "predict", "score", "_skl_callbacks")


def is_unmodified(estimator: BaseEstimator) -> bool:
    """Return False for a user's subclass, and for an instance with its own methods or callbacks."""
    return type(estimator).__module__ == "fastml" and has_no_hooks(estimator)


def has_no_hooks(estimator: BaseEstimator) -> bool:
    return vars(estimator).keys().isdisjoint(_HOOKS)


@dataclass(frozen=True)
class Chain:
    """Transformers followed by a transformer or a regressor. `is_weighted` has one flag a step.

    A summary is a `Summaries` of the unweighted and the weighted moments; either may be None.
    """

    steps: Sequence[AffineStep]
    is_weighted: Sequence[bool]
    sample_weight: ArrayLike | None = None

    @staticmethod
    def from_steps(
        steps: Sequence[Any], step_params: Sequence[Mapping[str, Any]] = ()
    ) -> "Chain | None":
        """Return None unless all `steps` opt in, and `step_params` hold only the same weights."""
        for index, step in enumerate(steps, 1):
            is_step = isinstance(step, AffineStep) and is_unmodified(step)
            if not (is_step and step._supports_moments()):
                return None
            if step._uses_targets and index < len(steps):
                return None
        weights = [params.get("sample_weight") for params in step_params] or [None] * len(steps)
        distinct = {id(value): value for value in weights if value is not None}
        if len(distinct) > 1 or any(params.keys() - {"sample_weight"} for params in step_params):
            return None
        return Chain(steps, [value is not None for value in weights], *distinct.values())

    @property
    def uses_targets(self) -> bool:
        return any(step._uses_targets for step in self.steps)

    def check_parameters(self) -> None:
        for step in self.steps:
            step._check_parameters()

    def read_rows(self, X: MatrixLike, y: ArrayLike | None) -> "TrainingRows | None":
        """Validate in-memory data. Return None if it is sparse, needs a schema, or is too wide."""
        if is_sparse(X) or (isinstance(self.steps[0], TableMixin) and has_encoded_columns(X)):
            return None
        self.check_parameters()
        matrix = self.steps[0]._read_matrix(X)
        rows = TrainingRows.from_arguments(matrix, y, self.sample_weight, self.uses_targets)
        (n, d), column_count = matrix.shape, rows.Xy.column_count
        is_tall = n > column_count * (1 if column_count <= _FEW_COLUMNS else 4)
        is_cheap = column_count <= min(_MAX_COLUMNS, max(2 * d, _FEW_COLUMNS))
        return rows if is_tall and is_cheap else None

    def fit_source(self, source: BatchSource) -> None:
        """Fit in one pass. Weights that only the batches hold apply to every step."""
        self.check_parameters()
        is_mixed = len(set(self.is_weighted)) > 1
        reducer = partial(_reduce_batch, self.uses_targets, is_mixed)
        chain = self if is_mixed else replace(self, is_weighted=[True] * len(self.steps))
        chain.fit_statistics(source.reduce_batches(reducer))

    def fit_statistics(self, statistics: BatchStatistics) -> None:
        """Fit each step to the mapped moments. If one raises, all are left as they were."""
        snapshots = [vars(step).copy() for step in self.steps]
        try:
            with configure_blas_threads(statistics.column_count, SMALL_CHOLESKY):
                self._fit_steps(statistics)
        except BaseException:
            for step, snapshot in zip(self.steps, snapshots, strict=True):
                step.__dict__ = snapshot
            raise

    def _fit_steps(self, statistics: BatchStatistics) -> None:
        summaries = {}
        for key in set(self.is_weighted):  # factor the scatter once for all steps
            moments = statistics.summary.parts[key]
            summaries[key] = replace(moments, scatter=None, roots=(moments.root(),))
        for index, (step, key) in enumerate(zip(self.steps, self.is_weighted, strict=True), 1):
            if step._uses_targets:
                step._fit_moments(statistics._replace(summary=summaries[key]))
            else:
                summary = summaries[key].select_targets(statistics.column_count, slice(0, 0))
                step._fit_moments(
                    statistics._replace(summary=summary, flat_y=False, target_labels=None)
                )
            if index == len(self.steps):
                return
            affine_map = step._get_affine_map()
            # An output that is null under weights may vary in the rows of weight zero.
            maps = affine_map._replace(is_null=None) if key else affine_map, affine_map
            summaries = {
                key: maps[key].map_moments(summaries[key], statistics.dtype)
                for key in set(self.is_weighted[index:])
            }
            statistics = statistics._replace(
                column_count=len(affine_map.offset), names=_get_output_names(step)
            )

    def store_row_results(self, rows: "TrainingRows") -> None:
        """Complete a fit to the statistics of `rows` with the attributes that need the rows."""

        def project_rows(last_map: AffineMap) -> np.ndarray:
            maps = [step._get_affine_map() for step in reversed(self.steps[:-1])]
            return rows.project_features(reduce(AffineMap.prepend_map, maps, last_map))

        if isinstance(regressor := self.steps[-1], RegressionStep):
            regressor._store_row_results(project_rows, rows.get_targets())

    def compose_maps(self) -> AffineMap:
        """Return the map from X to the predictions of the last step."""
        maps = []
        for step in reversed(self.steps):
            step._require_fitted()
            maps.append(step._get_affine_map())
        return reduce(AffineMap.prepend_map, maps)

    @np.errstate(all="raise", under="ignore")
    def predict_targets(self, X: MatrixLike, dtype: type | None = None) -> np.ndarray:
        """Return the (n, t) predictions from one read of X, by default in the steps' dtype."""
        for step, next_step in zip(self.steps, self.steps[1:], strict=False):
            names = getattr(next_step, "feature_names_in_", None)
            if _get_output_names(step) != (names if names is None else names.tolist()):
                raise ValueError("The feature names of consecutive steps differ.")
        model, matrix = self.compose_maps(), self.steps[0]._read_query_matrix(X)
        if not np.isfinite(model.offset).all():
            raise ValueError(f"The composed map has the offset {model.offset}.")
        regressor = self.steps[-1]
        assert isinstance(regressor, RegressionStep)
        result_dtype = dtype or regressor._get_prediction_dtype(matrix)
        return matrix.compute_product(model.matrix, model.shift, model.offset, result_dtype)


@dataclass(frozen=True)
class TrainingRows:
    """X followed by y, the weights, and the statistics of X without their summary."""

    Xy: DesignMatrix
    weights: np.ndarray | None
    template: BatchStatistics

    @staticmethod
    def from_arguments(
        X: DesignMatrix,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        uses_targets: bool = True,
    ) -> "TrainingRows":
        """Validate `sample_weight`, and y if `uses_targets`."""
        Xy, flat_y, labels = X, False, None
        if uses_targets:
            targets = as_targets(y, X.row_count)
            Xy, flat_y = X.concatenate_columns(targets), targets.ndim == 1
            labels = None if flat_y else get_target_labels(y)
        template = BatchStatistics(None, *X.shape, X.names, X.dtype, flat_y, labels)
        return TrainingRows(Xy, as_weights(sample_weight, X.row_count), template)

    @property
    def target_count(self) -> int:
        return self.Xy.column_count - self.template.column_count

    def get_targets(self) -> DesignMatrix:
        return self.Xy.slice_columns(self.template.column_count, self.Xy.column_count)

    def project_features(self, model: AffineMap) -> np.ndarray:
        """Return the image of X under `model`."""
        X = self.Xy.slice_columns(0, self.template.column_count)
        return X.compute_product(model.matrix, model.shift, model.offset)

    def select_rows(self, selection: Selection) -> "TrainingRows":
        Xy, weights = select_weighted_rows(self.Xy, self.weights, selection)
        return TrainingRows(Xy, weights, self.template._replace(row_count=Xy.row_count))

    def summarize_rows(
        self, keys: set[bool], selection: Selection | None = None
    ) -> BatchStatistics:
        """Return the statistics of the selected rows, with weights if True is among `keys`."""
        rows = self if selection is None else self.select_rows(selection)
        summary = _summarize_rows(rows.Xy, rows.weights, self.target_count, keys)
        return rows.template._replace(summary=summary)


def _summarize_rows(
    Xy: DesignMatrix, weights: np.ndarray | None, target_count: int, keys: set[bool]
) -> Summaries:
    return Summaries(
        tuple(
            compute_accurate_moments(Xy, weights if key else None, target_count)
            if key in keys
            else None
            for key in (False, True)
        )
    )


def _reduce_batch(uses_targets: bool, is_mixed: bool, batch: Batch) -> Summaries:
    Xy = batch.X.concatenate_columns(batch.read_targets()) if uses_targets else batch.X
    target_count = Xy.column_count - batch.X.column_count
    return _summarize_rows(Xy, batch.read_weights(), target_count, {True, not is_mixed})


def _get_output_names(step: BaseEstimator) -> list[str] | None:
    """Return the column names of the step's output, if `set_output` makes that a table."""
    return step.get_feature_names_out().tolist() if has_table_output(step) else None
