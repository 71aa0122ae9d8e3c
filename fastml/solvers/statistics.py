"""The statistics of an unpenalized fit, from which inference is computed without reading X."""

from typing import TypedDict

import numpy as np

from fastml._linalg.equations import RefinableProblem
from fastml._linalg.factor import DenseFactor
from fastml._linalg.solve import FactoredSystem, LinearSolution
from fastml._linalg.spectrum import EPS
from fastml._matrix import compute_row_norms
from fastml._matrix.weight_statistics import WeightStatistics
from fastml.moments import FactoredMoments
from fastml.moments.factored import MAX_JOINT_TARGETS


class InferenceStatistics(TypedDict):
    """A fit of d features and t targets, as a dict. Its keys are public and stored."""

    coef: np.ndarray  # (d, t); this and the next three are the fields of `LinearSolution`
    intercept: np.ndarray
    origin: np.ndarray
    level: np.ndarray  # `prediction_at_origin`
    offset: np.ndarray  # the mean of X minus `origin`
    residual_norm: np.ndarray  # (t,); unlike the RSS, it cannot overflow
    weight: float
    weight_statistics: WeightStatistics | None
    centred: bool
    column_sums: np.ndarray | None  # (d,) weighted sums of X, if not `centred`
    precision: float  # relative error of the sums and products
    eps: np.ndarray  # (d,) machine epsilon of each stored column
    varying: np.ndarray  # (d,) mask of the columns that all the following cover
    lengths: np.ndarray  # norms of those columns, centered and weighted
    root: np.ndarray  # R with R'R = their scatter; triangular if there is no `whitener`
    whitener: np.ndarray | None  # this and the next two are as in `DenseFactor`
    relations: np.ndarray | None
    contraction: float


def collect_inference_statistics(
    problem: RefinableProblem,
    system: FactoredSystem,
    solution: LinearSolution,
    gram_factor: np.ndarray,
) -> InferenceStatistics:
    """Collect the by-products of the solve. Derived quantities are computed on demand."""
    equations, factor = problem.equations, system.factor
    dense = factor if isinstance(factor, DenseFactor) else None
    return {
        "coef": solution.coef.copy(),  # users may edit `coef_` in place
        "intercept": solution.intercept.copy(),
        "origin": solution.origin,
        "level": solution.prediction_at_origin,
        "offset": equations.x_offset,
        "residual_norm": np.sqrt(solution.rss),
        "weight": equations.weight,
        "weight_statistics": equations.weight_statistics,
        "centred": problem.fit_intercept,
        "column_sums": equations.column_sums,
        "precision": equations.precision,
        "eps": problem.eps,
        "varying": system.column_mask,
        "lengths": system.column_norms,
        "root": gram_factor,
        "whitener": dense.whitener if dense else None,
        "relations": dense.relations if dense else None,
        "contraction": factor.contraction,
    }


def compute_null_basis(statistics: InferenceStatistics) -> np.ndarray:
    """Return a (d, d - rank) basis of the null space of the centered X."""
    varying, relations = statistics["varying"], statistics["relations"]
    null = np.zeros((len(varying), len(varying) - len(statistics["root"])))
    constant_count = len(varying) - len(statistics["lengths"])
    if constant_count:
        null[~varying, np.arange(constant_count)] = 1.0
    if relations is not None:
        column_std = statistics["lengths"] / np.sqrt(statistics["weight"])
        null[varying, constant_count:] = (relations / column_std).T
    return null


def is_same_solution(statistics: InferenceStatistics, coef: np.ndarray) -> bool:
    """Return True if (d, t) `coef` gives the fit's predictions, to an iterative solver's error."""
    if coef.shape != statistics["coef"].shape:
        return False
    expected, actual = statistics["coef"][statistics["varying"]], coef[statistics["varying"]]
    errors = compute_row_norms((statistics["root"] @ (actual - expected)).T)
    tolerances = 1e-3 * statistics["residual_norm"] + 1e-6 * statistics["lengths"] @ np.abs(
        expected
    )
    return bool((errors <= tolerances).all())


def rebuild_moments(statistics: InferenceStatistics, row_count: int) -> FactoredMoments:
    """Return the moments of ``[X, y]``, which the statistics of an unpenalized fit determine."""
    coef, origin, offset = statistics["coef"], statistics["origin"], statistics["offset"]
    (d, t), rank = coef.shape, len(statistics["root"])
    gram_factor = np.zeros((rank + 1, d + t))
    gram_factor[:rank, :d][:, statistics["varying"]] = statistics["root"]
    gram_factor[:rank, d:] = gram_factor[:rank, :d] @ coef
    gram_factor[rank, d:] = statistics["residual_norm"]  # products of two targets are never needed
    origins = np.concatenate([origin, statistics["level"]])
    offsets, eps = np.concatenate([offset, offset @ coef]), np.append(statistics["eps"], [EPS] * t)
    means = np.array([statistics["weight"]]), origins[None], offsets[None]
    if (column_sums := statistics["column_sums"]) is not None:
        column_sums = np.append(column_sums, [np.nan] * t)  # those of y are not kept or needed
    return FactoredMoments(
        *means,
        row_count,
        eps,
        roots=(gram_factor,),
        centred=statistics["centred"],
        weight_statistics=statistics["weight_statistics"],
        column_sums=column_sums,
        n_separate_targets=t if t > max(d, MAX_JOINT_TARGETS) else 0,
    )
