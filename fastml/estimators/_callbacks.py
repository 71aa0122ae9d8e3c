"""scikit-learn's callbacks, for a fit that is one task."""

from collections.abc import Callable
from typing import Self

from sklearn.callback import CallbackSupportMixin, with_callbacks

from fastml._data import ArrayLike, MatrixLike


class FitCallbackMixin(CallbackSupportMixin):
    """Adds `set_callbacks`. The callbacks run at the start and the end of a fit."""

    @with_callbacks
    def _run_with_callbacks(
        self,
        fit: Callable[..., Self],
        X: MatrixLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
    ) -> Self:
        if not hasattr(self, "_skl_callbacks"):
            return fit(X, y, sample_weight)
        context, params = (
            self._init_callback_context(),
            self._get_manual_callback_params(sample_weight),
        )
        context.call_on_fit_task_begin(
            estimator=self, X=X, y=y, metadata=params["on_fit_task_begin"]
        )
        fit(X, y, sample_weight)
        context.call_on_fit_task_end(
            estimator=self,
            X=X,
            y=y,
            reconstruction_attributes={},
            metadata=params["on_fit_task_end"],
        )
        return self
