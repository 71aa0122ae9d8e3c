"""The result of an optimizer, and the convergence warning."""

import sys
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from fastml._errors import warn_caller


class Status(Enum):
    """The reason an optimizer stopped. The value is the verb phrase of the warning."""

    CONVERGED = "converged"
    OUT_OF_ITERATIONS = "reached max_iter"
    STALLED = "found no step that decreases the loss"
    DIVERGED = "diverged"


@dataclass(frozen=True)
class OptimizationResult:
    """The final parameters `x`, their `loss`, and the `history` of the loss by iteration.

    `gap` is the duality gap, an upper bound on `loss` minus its minimum, if known.
    """

    x: np.ndarray
    loss: float
    gradient_norm: float
    n_iter: int
    status: Status
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
    gap: float | None = None

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    def warn_if_unconverged(self, method: str, advice: str = "Raise max_iter or tol.") -> None:
        if self.converged:
            return
        remaining, measure = self.gradient_norm, "gradient norm"
        if self.gap is not None:
            remaining, measure = self.gap / self.loss, "relative duality gap"
        warn_unconverged(
            method, self.n_iter, remaining, advice, measure=measure, status=self.status
        )


def warn_unconverged(
    method: str,
    n_iter: int,
    remaining: float,
    advice: str = "Raise max_iter or tol.",
    *,
    measure: str = "gradient norm",
    status: Status = Status.OUT_OF_ITERATIONS,
) -> None:
    """Warn, at the caller's line, that `method` stopped with `measure` equal to `remaining`.

    The category is scikit-learn's ConvergenceWarning if that is imported, as any filter requires.
    Otherwise it is the base class UserWarning, which avoids importing scikit-learn.
    """
    category = getattr(sys.modules.get("sklearn.exceptions"), "ConvergenceWarning", UserWarning)
    message = (
        f"{method} did not converge: it {status.value} at iteration {n_iter}, "
        f"with a final {measure} of {remaining:.3g}. {advice}"
    )
    sklearn_directories = getattr(sys.modules.get("sklearn"), "__path__", ())
    warn_caller(message, category, sklearn_directories)
