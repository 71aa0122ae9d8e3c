"""The migration of stored states: the only code that knows the keys of earlier releases."""

import copy
import inspect
import math
import pickle
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

FORMAT_VERSION = 1

type State = dict[str, Any]


def _make_frequency_statistics(total: float, count: int) -> State:
    """Return `WeightStatistics` under which weights keep counting rows, also in later batches."""
    return {
        "total": total,
        "count": count,
        "log_sum": 0.0 if total == count else math.nan,  # not stored
        "pair_fraction": math.nan,
        "kind": "frequency",
    }


def _migrate_moments(state: State) -> None:
    total = state["weight"] if "weight" in state else float(state["weights"].sum())
    state["weight_statistics"] = _make_frequency_statistics(total, state["count"])


def _migrate_pca_result(state: State) -> None:
    state["divisor"] = state["weight"] - 1


def _group_keys(state: State, name: str, **fields: str) -> None:
    """Move the keys that are the values of `fields`, if `fit` has set them, into `state[name]`."""
    if values := {field: state.pop(key) for field, key in fields.items() if key in state}:
        state[name] = values


def _name_items(values: Iterable[object], names: str) -> State:
    """Return a tuple as a dict with the space-separated `names`. Trailing items may be missing."""
    return dict(zip(names.split(), values, strict=False))


def _migrate_streaming(state: State) -> None:
    if "_seen" not in state:
        return
    keys = {"n_rows": "row_count", "n_columns": "column_count"}
    statistics = {keys.get(key, key): value for key, value in state.pop("_seen").items()}
    state["_streaming_state"] = {"statistics": statistics, "is_pending": state.pop("_unsolved")}
    if evidence := state.pop("_evidence", None):
        weights = _make_frequency_statistics(evidence["weight"], statistics["row_count"])
        eps = np.full(len(evidence["origin"]), np.finfo(statistics["dtype"]).eps, np.float64)
        added = {"weight_statistics": weights, "column_sums": None, "eps": eps}
        state["_inference_statistics"] = evidence | added


def _migrate_linear_model(state: State) -> None:
    if anchor := state.pop("_anchor", None):
        state["_centered_model"] = _name_items(anchor, "origin prediction_at_origin coef intercept")


def _migrate_least_squares(state: State) -> None:
    state.pop("_n_singular", None)
    _group_keys(state, "_state", gram_factor="_root", is_factorization_deferred="_unfactored")


def _migrate_expansion(state: State) -> None:
    line = state.pop("_line", None)
    if line and not state["_streaming_state"]["is_pending"]:
        state["_expansion_state"] = _name_items(line, "coef origin prediction_at_origin") | {
            "reported_coef": np.array(state["coef_"], np.float64),
            "reported_intercept": np.array(state["intercept_"], np.float64),
        }


def _migrate_polynomial(state: State) -> None:
    if "_terms" in state:
        state["_state"] = _name_items(state.pop("_terms"), "links factors")


def _migrate_sgd(state: State) -> None:
    if "_memory" in state:
        settings, coefficients, memory = state.pop("_memory")
        settings = _name_items(settings, "is_automatic loss fit_intercept average")
        state["_state"] = {"settings": settings, "coefficients": coefficients, "memory": memory}


def _migrate_kernel_pca(state: State) -> None:
    if kernel := state.pop("_kernel", None):
        state["_state"] = {
            "kernel": kernel["name"],
            "kernel_params": kernel["options"],
            "eigenvalues": copy.copy(state["eigenvalues_"]),
            "eigenvectors": state.pop("eigenvectors_"),
            **{key: kernel[key] for key in ("gamma", "degree", "coef0")},
            **_name_items(state.pop("_map"), "origin origin_remainder axes columns"),
        }


def _migrate_training_data(state: State) -> None:
    if metric := state.pop("_metric", None):
        _group_keys(state, "_training_data", points="_points", eps="_eps")
        state["_training_data"].update(metric_name=metric["name"], metric_options=metric["options"])


def _migrate_classical_mds(state: State) -> None:
    if "_mapping" in state:
        is_euclidean = state["_metric"] == {"name": "euclidean", "options": {}}
        names = "mean axes offset" if is_euclidean else "eigenvalues eigenvectors column_means"
        state["_state"] = {"mapping": _name_items(state.pop("_mapping"), names)}
    _migrate_training_data(state)


def _migrate_mds(state: State) -> None:
    _group_keys(state, "_state", disparity_curve="_curve")
    _migrate_training_data(state)


def _migrate_isomap(state: State) -> None:
    if "_rule" in state:
        state["_state"] = _name_items(
            (*state.pop("_rule"), *state.pop("_pairs"), *state.pop("_map")),
            "n_neighbors radius eigenvalues eigenvectors column_means axes",
        )
    _migrate_training_data(state)


def _migrate_lle(state: State) -> None:
    _group_keys(state, "_state", n_neighbors="_k", reg="_reg")
    _migrate_training_data(state)


def _migrate_tsne(state: State) -> None:
    if settings := state.pop("_settings", None):
        settings = dict(settings, normalization=state.pop("_mass"))
        state["_state"] = {"is_exact": settings.pop("all_pairs"), **settings}
    _migrate_training_data(state)


# Conversions from version 0 (release 0.1.0), by the name of a class or of one of its bases.
# They modify the state in place, only convert data, and preserve unknown keys.
_MIGRATIONS: dict[str, Callable[[State], None]] = {
    "Moments": _migrate_moments,
    "FactoredMoments": _migrate_moments,
    "PCAResult": _migrate_pca_result,
    "StreamingMixin": _migrate_streaming,
    "LinearModel": _migrate_linear_model,
    "LinearRegression": _migrate_least_squares,
    "Ridge": _migrate_least_squares,
    "SGDRegressor": _migrate_sgd,
    "ExpansionModel": _migrate_expansion,
    "PolynomialRegression": _migrate_polynomial,
    "BasisRegression": partial(_group_keys, name="_state", column_counts="_widths"),
    "FourierBasis": partial(_group_keys, name="_state", harmonic_count="_count"),
    "GaussianBasis": partial(_group_keys, name="_state", is_radial="_radial"),
    "FastICA": partial(_group_keys, name="_state", mean="_mean", mean_remainder="_mean_remainder"),
    "KernelPCA": _migrate_kernel_pca,
    "ClassicalMDS": _migrate_classical_mds,
    "MDS": _migrate_mds,
    "Isomap": _migrate_isomap,
    "LocallyLinearEmbedding": _migrate_lle,
    "TSNE": _migrate_tsne,
}


@cache
def list_fastml_bases(cls: type) -> list[type]:
    """Return the classes in the MRO of `cls` that fastml defines, the most basic first."""
    return [base for base in reversed(cls.__mro__) if base.__module__.partition(".")[0] == "fastml"]


@cache
def _get_default_parameters(cls: type) -> State:
    """Return the defaults of the constructor of the fastml estimator that `cls` is or extends."""
    base = list_fastml_bases(cls)[-1]
    parameters = inspect.signature(base).parameters.values() if hasattr(base, "get_params") else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def migrate_state(cls: type, state: State) -> State:
    """Return the pickled `state` of an instance of `cls` in the current format.

    A parameter that was added after the state was stored gets its default.
    """
    state = _get_default_parameters(cls) | state
    version = state.pop("_format_version", 0)
    if version > FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"This {cls.__name__} was stored in format version {version}, but this release of "
            f"fastml reads up to version {FORMAT_VERSION}. Upgrade fastml to load it."
        )
    if version == 0:
        for base in list_fastml_bases(cls):
            if migrate := _MIGRATIONS.get(base.__name__):
                migrate(state)
    return state
