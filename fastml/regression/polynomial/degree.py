"""Cross-validation of polynomial degrees, from fold moments or by refitting each fold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._linalg.spectrum import EPS
from fastml._matrix import DesignMatrix, Selection
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.moments import Moments
from fastml.moments.factored import split_targets
from fastml.moments.folds import Folds, select_weighted_rows
from fastml.moments.splits import FoldMoments
from fastml.regression.basis import materialize_if_cheap
from fastml.regression.subset_equations import SubsetEquations
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.equations import MatrixEquations
from fastml.solvers.normal_equations import solve_equations

from .mixing import PenaltyTransform, TransformedDesign
from .ridge import are_monomials_accurate, fit_ridge
from .terms import NewtonBasis

_TOLERANCE = 1e-10  # of a fold's coefficients
_TIE_TOLERANCE = 1e-9


class DegreeErrors(NamedTuple):
    """Each model's mean squared error over splits and targets, and the best model's index."""

    train: np.ndarray
    validation: np.ndarray
    best_index: int


class ValidationResult(NamedTuple):
    """The (2, m) training and validation errors, and the error due to rounding alone."""

    errors: np.ndarray
    rounding: float


def cross_validate(
    problem: LinearProblem, terms: NewtonBasis, term_counts: list[int], folds: Folds
) -> tuple[DegreeErrors, list[Moments] | None]:
    """Score the model for each of `term_counts`. Also return the fold moments, if reusable."""
    X, weights, fold_moments = problem.X, problem.weights, None

    def validate_targets(group: slice) -> ValidationResult:
        nonlocal fold_moments
        subproblem = _select_targets(problem, group)

        def select_rows(selection: Selection) -> tuple[DesignMatrix, np.ndarray | None]:
            # Selected before the expansion, an interleaved fold is a strided view.
            X_fold, fold_weights = select_weighted_rows(X, weights, selection)
            y_fold = subproblem.y.gather_rows(selection)
            return terms.expand(X_fold).concatenate_columns(y_fold), fold_weights

        Xy = terms.expand(X).concatenate_columns(subproblem.y)
        moments = FoldMoments.from_rows(Xy, weights, folds, select_rows)
        if subproblem is problem:
            fold_moments = [test.moments for _, test in moments.splits]
        return validate_by_moments(
            moments, terms, term_counts, subproblem.alpha, problem.fit_intercept
        )

    return select_model(validate_targets, problem.y.column_count, term_counts), fold_moments


def _select_targets(problem: LinearProblem, group: slice) -> LinearProblem:
    if group.stop - group.start == problem.y.column_count:
        return problem
    targets = problem.y.slice_columns(group.start, group.stop)
    return problem._replace(y=targets, alpha=problem.alpha[group])


def validate_by_moments(
    moments: FoldMoments,
    terms: NewtonBasis,
    term_counts: list[int],
    alpha: np.ndarray,
    fit_intercept: bool,
    eps: float = EPS,
) -> ValidationResult:
    """Score each model from the `moments` of `terms`, of the relative error `eps`, and targets."""
    feature_count, errors = len(moments.total.eps) - len(alpha), np.zeros((2, len(term_counts)))
    # A perfect fit needs the factors for its training error, so its validation reads no rows.
    splits = [
        (SubsetEquations(train, feature_count, fit_intercept), test._replace(select_rows=None))
        for train, test in moments.splits
    ]
    with configure_blas_threads(feature_count, SMALL_CHOLESKY):
        for index, term_count in enumerate(term_counts):
            transform, penalty = _make_coordinates(terms.truncate(term_count), bool(alpha.any()))
            matrix = np.zeros((feature_count, len(penalty)))
            matrix[: len(penalty)] = transform
            for train, test in splits:
                design = TransformedDesign(train, matrix, _TOLERANCE, eps)
                solution = solve_equations(design, alpha, penalty).solution
                rss = test.compute_rss(train.subset.moments, matrix @ solution.coef)
                errors[:, index] += (
                    solution.rss.mean() / train.equations.weight,
                    rss.mean() / test.moments.weight,
                )
    return ValidationResult(
        errors / len(splits), _estimate_rounding(moments.total.moments, feature_count)
    )


def validate_by_refits(
    problem: LinearProblem, terms: NewtonBasis, term_counts: list[int], folds: Folds
) -> DegreeErrors:
    """Score the models by refitting each fold, which needs no (p, p) matrix."""

    def validate_targets(group: slice) -> ValidationResult:
        return _refit_folds(_select_targets(problem, group), terms, term_counts, folds)

    return select_model(validate_targets, problem.y.column_count, term_counts)


def _refit_folds(
    problem: LinearProblem, terms: NewtonBasis, term_counts: list[int], folds: Folds
) -> ValidationResult:
    X, targets, weights = problem[:3]
    X.require_finite()
    y_moments = FoldMoments.from_rows(targets, weights, folds)
    is_penalized, errors = bool(problem.alpha.any()), np.zeros((2, len(term_counts)))
    use_transform = [
        is_penalized and not are_monomials_accurate(problem, terms.truncate(term_count))
        for term_count in term_counts
    ]
    for split, (train, test) in enumerate(y_moments.splits):
        X_train, train_weights = select_weighted_rows(X, weights, folds.get_train_rows(split))
        y_train = targets.gather_rows(folds.get_train_rows(split))
        X_test, test_weights = select_weighted_rows(X, weights, folds.get_test_rows(split))
        y_test = targets.gather_rows(folds.get_test_rows(split)).copy_matrix()
        for index, term_count in enumerate(term_counts):
            model_terms = terms.truncate(term_count)
            use_monomials = is_penalized and not use_transform[index]
            expand = (model_terms.make_monomial_basis() if use_monomials else model_terms).expand
            features = materialize_if_cheap(expand(X_train))
            subproblem = problem._replace(X=features, y=y_train, weights=train_weights)
            if use_transform[index]:
                solution = fit_ridge(MatrixEquations(subproblem), problem.alpha, model_terms)[
                    0
                ].solution
            else:
                solution = solve_linear_problem(subproblem).solution
            residuals = y_test - expand(X_test).compute_product(
                solution.coef, shift=solution.origin, offset=solution.prediction_at_origin
            )
            rss = (
                (residuals**2).sum(axis=0) if test_weights is None else test_weights @ residuals**2
            )
            errors[:, index] += (
                solution.rss.mean() / train.moments.weight,
                rss.mean() / test.moments.weight,
            )
    return ValidationResult(errors / len(folds), _estimate_rounding(y_moments.total.moments, 0))


def _estimate_rounding(total: Moments, feature_count: int) -> float:
    """Return the mean squared error of an exact fit: the rounding of y and of the terms."""
    variance = total.scatter.diagonal()[feature_count:].mean() / total.weight
    return EPS**2 * (np.mean(total.mean[feature_count:] ** 2) + 1e4 * variance)


def select_model(
    validate_targets: Callable[[slice], ValidationResult], target_count: int, term_counts: list[int]
) -> DegreeErrors:
    """Average `validate_targets` over groups of targets. The smallest model wins a tie."""
    errors, rounding = np.zeros((2, len(term_counts))), 0.0
    for group in split_targets(target_count, max(term_counts)):
        result, fraction = validate_targets(group), (group.stop - group.start) / target_count
        errors += fraction * result.errors
        rounding += fraction * result.rounding
    training, validation = errors
    tied_indices = np.flatnonzero(validation <= validation.min() * (1 + _TIE_TOLERANCE) + rounding)
    return DegreeErrors(
        training, validation, min(tied_indices.tolist(), key=term_counts.__getitem__)
    )


def _make_coordinates(terms: NewtonBasis, is_penalized: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and penalty of a `TransformedDesign`: one zero column if no terms."""
    if not (term_count := len(terms.links)):
        return np.zeros((1, 1)), np.ones(1)
    return (
        PenaltyTransform.from_basis(terms)[:2]
        if is_penalized
        else (np.eye(term_count), np.ones(term_count))
    )
