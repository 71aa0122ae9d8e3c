"""The base class of the regressors that fit one target by repeated passes over the rows."""

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import as_repeatable_source
from fastml._matrix import DesignMatrix
from fastml.estimators._base import check_single_target
from fastml.estimators._linear_model import LinearModel
from fastml.regression.linear import make_problem
from fastml.solvers import LinearProblem


class IterativeModel(LinearModel):
    """Reads the arguments of `fit` as a `LinearProblem`."""

    def _read_problem(
        self,
        X: MatrixLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        alpha: float = 0.0,
    ) -> LinearProblem:
        """Return `_make_problem` for X in memory, or for a repeatable source."""
        if not (source := as_repeatable_source(X, y, sample_weight)):
            return self._make_problem(self._read_matrix(X), y, sample_weight, alpha)
        self._require_target(y, X)
        example = source.prepare_passes().make_example_matrix()
        return self._make_problem(example, np.zeros(1), None, alpha)._replace(source=source)

    def _make_problem(
        self,
        X: DesignMatrix,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        alpha: float = 0.0,
    ) -> LinearProblem:
        """Return the least-squares problem with the L2 penalty `alpha`."""
        self._require_target(y)
        problem = make_problem(X, y, sample_weight, self.fit_intercept, alpha)
        check_single_target(problem.y)
        return problem
