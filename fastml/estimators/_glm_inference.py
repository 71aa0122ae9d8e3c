"""`summary` and `compute_influence`, for the generalized linear models."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.groups import Grouping, prepare_source_groups
from fastml._data.sources import Batch, as_repeatable_source
from fastml.estimators._base import Estimator
from fastml.estimators._glm_rows import TargetEncoder, read_offset
from fastml.estimators._summaries import (
    check_confidence,
    check_weight_type,
    has_data,
    list_terms,
    read_covariance_options,
    reduce_training_data,
    require_data,
    require_rows_in_memory,
)
from fastml.moments.summaries import Summaries
from fastml.objectives import MultinomialLoss
from fastml.regression.glm import GLMStatistics
from fastml.regression.inference.glm import GLMInference, Rows
from fastml.regression.inference.influence import Influence, compute_influence
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE, CovarianceOptions
from fastml.regression.inference.summary import GLMSummary
from fastml.solvers.newton.iteration import MAX_RANK_ORDER


class GLMInferenceMixin(Estimator):
    """Inference for a `GeneralizedLinearModel`."""

    fit_intercept: bool
    _statistics: GLMStatistics | None

    def summary(
        self,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        maxlags: int | None = None,
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> GLMSummary:
        """Return standard errors, z tests, ratios and deviances of a fit without a penalty.

        Parameters
        ----------
        X, y, sample_weight, offset : optional
            The arguments of `fit`. Robust errors need them, and so does a regressor's likelihood.
        cov_type, groups, maxlags, confidence, weight_type
            As in `LinearRegression.summary`.

        Returns
        -------
        GLMSummary

        Examples
        --------
        >>> from fastml import PoissonRegressor
        >>> model = PoissonRegressor(alpha=0).fit([[0], [0], [1], [1]], [1, 3, 7, 9])
        >>> model.summary().std_errors.round(3)
        array([0.5  , 0.559])
        """
        options, sums = read_covariance_options(cov_type, groups, maxlags), None
        check_confidence(confidence)
        inference = self._make_inference(weight_type)
        if cov_type == "nonrobust" and getattr(self, "class_weight", None):
            raise ValueError(
                "With class_weight, the model-based standard errors do not hold. Call "
                "summary(X, y, cov_type='HC1')."
            )
        if cov_type != "nonrobust" or has_data(X, y, sample_weight):
            encoder = self._learn_target_encoder(options, X, y, sample_weight, offset, groups)
            reducer = partial(_reduce_batch, inference, options, encoder)
            data = X, y, sample_weight, groups, offset
            sums = reduce_training_data(self, self._read_query_matrix, reducer, options, *data)
        names, has_intercept = self._list_column_names(), inference.has_intercept
        summary = inference.build_summary(
            ["intercept"] * has_intercept + names,
            list_terms(self, names, has_intercept),
            [str(label) for label in getattr(self, "classes_", ())],
            *(confidence, cov_type, sums),
        )
        return replace(summary, n_dropped=self._schema.dropped_count) if self._schema else summary

    def compute_influence(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        weight_type: str | None = None,
    ) -> Influence:
        """Return each training row's leverage, Pearson residual and Cook's distance.

        The arguments are those of `summary`. Leaving out a row is approximated by one Newton step.
        """
        require_rows_in_memory(X)
        inference = self._make_inference(weight_type)
        if isinstance(inference.loss, MultinomialLoss):
            raise ValueError(
                f"compute_influence needs two classes, got {inference.loss.class_count}."
            )
        batch = Batch(self._read_query_matrix(X), y, sample_weight, offset=offset)
        scores, _, totals = inference.compute_scores(
            _read_rows(inference, self._encode_all_targets, batch)
        )
        inference.check_totals(totals)
        sigma = None if inference.has_known_dispersion else np.sqrt([inference.dispersion])
        return compute_influence(scores, sigma)

    def _make_inference(self: Any, weight_type: str | None) -> GLMInference:
        self._require_fitted()
        check_weight_type(weight_type)
        if self._statistics is None:
            raise ValueError(f"Inference needs {self._describe_missing_statistics()}")
        return GLMInference(
            self._statistics, self._get_loss(), bool(self.fit_intercept), weight_type
        )

    def _describe_missing_statistics(self: Any) -> str:
        if self.alpha:
            return f"a fit without a penalty, but alpha={self.alpha}: set alpha=0."
        row_count, column_count = np.atleast_2d(self._get_dense_coef()).shape
        if (order := max(row_count - 1, 1) * column_count) > MAX_RANK_ORDER:
            return f"at most {MAX_RANK_ORDER:,} coefficients, but the model has {order:,}."
        return (
            "a fit without a penalty and without separation. Drop or merge the columns that the "
            "warning of fit names, and fit again with alpha=0."
        )

    def _encode_all_targets(
        self, batch: Batch, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the targets and weights as `fit` derives them. A copy takes the side effects."""
        model: Any = copy.copy(self)
        _, targets, weights, _ = model._read_targets(batch, weights)
        self._check_same_classes(model)
        return targets, weights

    def _learn_target_encoder(
        self,
        options: CovarianceOptions,
        X: MatrixLike | None,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        groups: object,
    ) -> TargetEncoder:
        groups = prepare_source_groups(groups, getattr(self, "feature_names_in_", ()), X)
        if not (source := as_repeatable_source(X, y, sample_weight, offset=offset, groups=groups)):
            require_data(options, X, y)
            return self._encode_all_targets
        model: Any = copy.copy(self)
        encoder = model._learn_source_targets(source)[1]
        self._check_same_classes(model)
        return encoder

    def _check_same_classes(self, other: object) -> None:
        if not np.array_equal(getattr(self, "classes_", ()), getattr(other, "classes_", ())):
            raise ValueError(DATA_MISMATCH_MESSAGE)


def _read_rows(inference: GLMInference, encode_targets: TargetEncoder, batch: Batch) -> Rows:
    weights = batch.read_weights()
    offset = read_offset(batch.offset, batch.X, len(inference.statistics.parameters))
    return batch.X, *encode_targets(batch, weights), offset


def _reduce_batch(
    inference: GLMInference,
    options: CovarianceOptions,
    encode_targets: TargetEncoder,
    batch: Batch,
    groupings: list[Grouping] | None,
    start: int | None,
) -> Summaries:
    return inference.reduce_rows(
        options, _read_rows(inference, encode_targets, batch), groupings, start
    )
