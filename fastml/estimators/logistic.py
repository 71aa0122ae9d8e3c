"""LogisticRegression."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin

from fastml._data import ArrayLike, MatrixLike, encode_labels
from fastml._data.inputs import require_weight
from fastml._data.sources import Batch, RepeatableSource
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix
from fastml._matrix.arrays import convert_dtype, get_namespace, take_values
from fastml._matrix.weights import sum_by_class
from fastml.decomposition.lda.posterior import compute_probabilities, predict_labels
from fastml.estimators._base import Constraints, accept_options
from fastml.estimators._glm import SOLVER_NAMES, GeneralizedLinearModel
from fastml.estimators._glm_rows import TargetEncoder
from fastml.estimators._labels import compute_accuracy, read_batch_labels, validate_labels
from fastml.estimators._linear_model import SparseCoefMixin
from fastml.estimators._methods import wrap_public_methods
from fastml.objectives import LogisticLoss, Loss, MultinomialLoss
from fastml.regression.glm import GLMResult


@wrap_public_methods
class LogisticRegression(ClassifierMixin, SparseCoefMixin, GeneralizedLinearModel):
    """A classifier whose log-odds are linear in X. With more than two classes it is multinomial.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the penalty, which is added to the summed log-loss. It is ``1 / C``.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, which sets coefficients to exactly 0.
    fit_intercept : bool, default=True
    class_weight : dict or "balanced", optional
        A factor of the weights for each label. "balanced" gives each class the same total weight.
    random_state : int or RandomState, optional
        Accepted and not needed: the fit is deterministic.
    solver : str, default="auto"
        Accepts scikit-learn's names. Newton's method is used for all of them.
    max_iter : int, default=100
        The maximum number of Newton iterations.
    tol : float, default=1e-4
        Stop after a step of about `tol` standard errors. The remaining error is far smaller.
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
    verbose : int, default=0
        If positive, a progress bar shows each pass over a source.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    classes_ : (k,) array
    coef_ : (k, d) array
        For two classes, one row: that of the log-odds of ``classes_[1]``.
    intercept_ : (k,) or (1,) array
    n_iter_ : (1,) array
    coef_names_ : (d,) array
    solver_ : str
    n_features_in_ : int
    feature_names_in_ : array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import LogisticRegression
    >>> X, y = [[0], [0], [1], [1], [1], [1]], ["no", "yes", "no", "yes", "yes", "yes"]
    >>> LogisticRegression(alpha=0).fit(X, y).predict_proba([[0], [1]]).round(6)
    array([[0.5 , 0.5 ],
           [0.25, 0.75]])
    """

    _constraints: ClassVar[Constraints] = {
        **GeneralizedLinearModel._constraints,
        "solver": accept_options(*SOLVER_NAMES, "liblinear", "sag", "saga"),
    }

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _read_targets(
        self, batch: Batch, weights: np.ndarray | None
    ) -> tuple[Loss, np.ndarray, np.ndarray | None, float]:
        self.classes_, codes = encode_labels(validate_labels(batch.y), batch.X.row_count, "y")
        # Without weights every class is present, so the serial count is not needed.
        is_weighted = weights is not None or self.class_weight is not None
        totals = np.bincount(codes, weights) if is_weighted else np.ones(len(self.classes_))
        loss, factors = self._weigh_classes(totals)
        return loss, *_convert_codes(codes, weights, factors), 1.0

    def _learn_source_targets(self, source: RepeatableSource) -> tuple[Loss, TargetEncoder, float]:
        batches = source.reduce_batches(_sum_class_weights).summary
        require_weight(len(batches))
        labels, totals = map(np.concatenate, zip(*batches, strict=True))
        self.classes_, codes = encode_labels(labels, len(labels), "y")
        loss, factors = self._weigh_classes(np.bincount(codes, totals))
        return loss, partial(_encode_targets, self.classes_, factors), 1.0

    def _weigh_classes(self, totals: np.ndarray) -> tuple[Loss, np.ndarray | None]:
        """Return the loss and each class's factor, given the `totals` of `sample_weight`."""
        labels, factors = self.classes_.tolist(), None
        if isinstance(self.class_weight, Mapping):
            factors = np.array([self.class_weight.get(label, 1.0) for label in labels], np.float64)
            unweighted = [label for label in labels if label not in self.class_weight]
            if unweighted and len(labels) - len(unweighted) != len(self.class_weight):
                raise ValueError(f"The classes, {unweighted}, are not in class_weight")
            if not ((factors >= 0) & (factors < np.inf)).all():
                raise make_parameter_error(
                    "class_weight", "finite and at least 0", self.class_weight
                )
        elif isinstance(self.class_weight, str) and self.class_weight == "balanced":
            factors = totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, np.inf)
        elif self.class_weight is not None:
            raise make_parameter_error(
                "class_weight", 'a dict, "balanced" or None', self.class_weight
            )
        if np.count_nonzero(totals := totals if factors is None else totals * factors) < 2:
            raise ValueError(
                "This solver needs samples of at least 2 classes in the data, but the data "
                f"contains only one class: {labels[totals.argmax()]}. Check y and its weights."
            )
        return self._get_loss(), factors

    def _get_loss(self) -> Loss:
        return LogisticLoss() if len(self.classes_) == 2 else MultinomialLoss(len(self.classes_))

    def _store_result(self, X: DesignMatrix, result: GLMResult) -> None:
        coef, intercept, _, origin, predictor = result.solution
        if len(intercept) > 1:  # a common shift changes no probability
            intercept, predictor = intercept - intercept.mean(), predictor - intercept.mean()
        self._store_coefficients(X, np.ascontiguousarray(coef.T), intercept, origin, predictor)
        self.intercept_ = intercept.astype(X.dtype)
        self.n_iter_ = np.array([result.optimization.n_iter], np.int32)

    def decision_function(self, X: MatrixLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return the score of each class; for two classes, the log-odds. See `predict`."""
        scores = self._map_predictor(convert_dtype, X, offset)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix
        offset : (n,) array, number or column name, optional
            A term of the log-odds, or of the score of each class as in `fit`. By default, the
            columns that `fit` named, or else 0.

        Returns
        -------
        (n,) array
        """
        return self._map_predictor(
            lambda scores, _: predict_labels(scores, np.asarray(self.classes_)), X, offset
        )

    def predict_proba(self, X: MatrixLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return the probability of each class. See `predict`."""
        return self._map_predictor(partial(compute_probabilities, log=False), X, offset)

    def predict_log_proba(self, X: MatrixLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return the logarithm of `predict_proba`, also where that underflows."""
        return self._map_predictor(partial(compute_probabilities, log=True), X, offset)

    def score(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the weighted accuracy of `predict` on X."""
        self._require_target(y)
        predicted = self.predict(X) if offset is None else self.predict(X, offset=offset)
        return compute_accuracy(y, predicted, sample_weight)


def _convert_codes(
    codes: np.ndarray, weights: np.ndarray | None, factors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    xp = get_namespace(codes)
    if factors is not None:
        weights = take_values(factors, codes) * (1.0 if weights is None else weights)
    return xp.astype(codes, xp.float64), weights


def _sum_class_weights(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    if (weights := batch.read_weights()) is not None and not batch.X.xp.any(weights > 0):
        return []
    labels, codes = read_batch_labels(batch)
    return [(labels, sum_by_class(codes, weights, len(labels)))]


def _encode_targets(
    classes: np.ndarray, factors: np.ndarray | None, batch: Batch, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    labels, codes = batch.read_labels("y")
    indices = classes.searchsorted(labels)
    if not np.array_equal(classes.take(indices, mode="clip"), labels):
        raise ValueError(f"y changed between two passes of the fit: it has the labels {labels}.")
    return _convert_codes(take_values(indices, codes), weights, factors)
