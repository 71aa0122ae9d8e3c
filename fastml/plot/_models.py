"""Access to fitted models, through their public attributes only."""

from typing import Any, Protocol


class FittedModel(Protocol):
    """An estimator of any library. Each plot checks for the attributes that it needs."""

    def __getattr__(self, name: str) -> Any: ...


def require_fitted(model: object) -> None:
    name = type(model).__name__
    if isinstance(model, type) or not hasattr(model, "fit"):
        raise TypeError(f"Expected a fitted estimator, got {name}.")
    if not hasattr(model, "n_features_in_"):
        raise ValueError(f"This {name} is not fitted yet: call fit before plotting it.")


def get_fitted_attribute(model: object, attributes: tuple[str, ...], expected_models: str) -> Any:
    """Return the first of `attributes` that `model` has, or raise TypeError."""
    require_fitted(model)
    for attribute in attributes:
        if (value := getattr(model, attribute, None)) is not None:
            return value
    name = type(model).__name__
    raise TypeError(f"This plot needs {expected_models}; this {name} has no {attributes[-1]}.")


def get_feature_names(model: FittedModel) -> list[str]:
    names = getattr(model, "feature_names_in_", None)
    return [f"x{j}" for j in range(model.n_features_in_)] if names is None else list(names)
