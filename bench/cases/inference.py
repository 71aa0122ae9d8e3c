"""A fit with its standard errors, and prediction intervals, against statsmodels."""

from functools import partial

import numpy as np
from scipy import stats

import fastml
from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.fits import SMALL_SHAPE

SHAPES = {"targets": [SMALL_SHAPE, Shape(100_000, 64)]}
LONG_SHAPES = {"targets": [Shape(100, 3), Shape(1_000_000, 4)]}


def add_intercept_column(data):
    return np.column_stack([np.ones(len(data.y)), data.X_float64])


def prepare_statsmodels(data):
    from statsmodels.regression.linear_model import OLS

    return partial(OLS, data.y, add_intercept_column(data), hasconst=True)


def compute_fastml_std_errors(data, cov_type):
    data_arguments = () if cov_type == "nonrobust" else (data.X, data.y)
    model = fastml.LinearRegression().fit(data.X, data.y)
    return model.summary(*data_arguments, cov_type=cov_type).std_errors


def compute_reference_fit(data):
    """Return the pseudoinverse, the leverages, the residuals and the residual variance."""
    design = add_intercept_column(data)
    pseudoinverse = np.linalg.solve(design.T @ design, design.T)
    residuals = data.y - design @ (pseudoinverse @ data.y)
    variance = residuals @ residuals / (len(design) - len(pseudoinverse))
    return pseudoinverse, np.einsum("ij,ji->i", design, pseudoinverse), residuals, variance


def compute_reference_std_errors(data, cov_type):
    pseudoinverse, leverages, residuals, variance = compute_reference_fit(data)
    noise_variance = (residuals / (1 - leverages)) ** 2 if cov_type == "HC3" else variance
    return np.sqrt((pseudoinverse**2 * noise_variance).sum(axis=1))


def compute_reference_intervals(data):
    pseudoinverse, leverages, residuals, variance = compute_reference_fit(data)
    margin = stats.t.ppf(0.975, len(residuals) - len(pseudoinverse)) * np.sqrt(
        variance * (1 + leverages)
    )
    return (data.y - residuals)[:, None] + margin[:, None] * [-1, 1]


def compute_statsmodels_std_errors(make_model, **options):
    """Also read the other statistics of fastml's summary, which statsmodels computes lazily."""
    result = make_model().fit(**options)
    result.pvalues, result.conf_int(), result.rsquared_adj, result.f_pvalue, result.aic
    return result.bse


def fit_statsmodels(data):
    return prepare_statsmodels(data)().fit(), add_intercept_column(data)


ROBUST_OPTIONS = {
    "summary_cluster": lambda n: {"groups": draw_clusters(n)[:, 0].copy()},
    "summary_two_way": lambda n: {"groups": draw_clusters(n)},
    "summary_HAC": lambda n: {"maxlags": 8},
}


def draw_clusters(row_count):
    return np.random.default_rng(1).integers(round(row_count**0.5), size=(row_count, 2))


def prepare_robust_options(name, data):
    options = ROBUST_OPTIONS[name](len(data.y))
    return "cluster" if "groups" in options else "HAC", options


def compute_fastml_robust_errors(arguments):
    data, (cov_type, options) = arguments
    model = fastml.LinearRegression().fit(data.X, data.y)
    return model.summary(data.X, data.y, cov_type=cov_type, **options).std_errors


def compute_statsmodels_robust_errors(arguments):
    make_model, (cov_type, options) = arguments
    return compute_statsmodels_std_errors(make_model, cov_type=cov_type, cov_kwds=options)


def prepare_pyfixest(name, data):
    import pandas as pd
    from pyfixest import feols

    features = pd.DataFrame(data.X_float64).add_prefix("x")
    groups = pd.DataFrame(prepare_robust_options(name, data)[1]["groups"]).add_prefix("g")
    table = pd.concat([features, groups], axis=1).assign(y=data.y)
    options = {"vcov": {"CRV1": "+".join(groups)}, "copy_data": False, "lean": True}
    return partial(feols, f"y ~ {' + '.join(features)}", table, **options)


def compute_reference_robust_errors(name, data):
    pseudoinverse, _, residuals, _ = compute_reference_fit(data)
    scores, options = (pseudoinverse * residuals).T, prepare_robust_options(name, data)[1]
    (n, p), lag_count = scores.shape, options.get("maxlags")
    if lag_count:
        lags = range(1, lag_count + 1)
        terms = [(1 - k / (lag_count + 1)) * (scores[k:] * scores[:-k]).sum(0) for k in lags]
        return np.sqrt((scores**2).sum(axis=0) + 2 * sum(terms))
    ways = [*options["groups"].reshape(n, -1).T]
    count, variances = min(len(np.unique(way)) for way in ways), np.zeros(p)
    ways += [ways[0] * (ways[1].max() + 1) + ways[1]] if len(ways) == 2 else []
    for sign, way in zip((1, 1, -1), ways, strict=False):
        variances += [sign * np.square(np.bincount(way, column)).sum() for column in scores.T]
    return np.sqrt(variances * count / (count - 1) * (n - 1) / (n - p))


def list_robust_implementations(name):
    """statsmodels corrects two-way errors differently, and pyfixest does so for Newey-West."""
    ours = make_fastml_implementation(
        compute_fastml_robust_errors, setup=lambda data: (data, prepare_robust_options(name, data))
    )
    statsmodels = make_statsmodels_implementation(
        "statsmodels",
        compute_statsmodels_robust_errors,
        setup=lambda data: (prepare_statsmodels(data), prepare_robust_options(name, data)),
    )
    pyfixest = Implementation(
        "pyfixest",
        lambda fit: fit().se().to_numpy(),
        required_module="pyfixest",
        setup=partial(prepare_pyfixest, name),
    )
    peers = {"summary_two_way": [pyfixest], "summary_HAC": [statsmodels]}
    return [ours, *peers.get(name, [statsmodels, pyfixest])]


make_statsmodels_implementation = partial(
    Implementation, required_module="statsmodels", setup=prepare_statsmodels
)
make_inference_case = partial(
    Case,
    make_data=datasets.make_regression,
    shapes=SHAPES,
    long_shapes=LONG_SHAPES,
    get_targets=lambda shape: [Target(2)],
)

CASES = [
    *(
        make_inference_case(
            name,
            implementations=[
                make_fastml_implementation(partial(compute_fastml_std_errors, cov_type=cov_type)),
                *(
                    make_statsmodels_implementation(
                        f"statsmodels {method}",
                        partial(compute_statsmodels_std_errors, method=method, cov_type=cov_type),
                    )
                    for method in ("pinv", "qr")
                ),
            ],
            compute_reference=partial(compute_reference_std_errors, cov_type=cov_type),
        )
        for name, cov_type in [("summary", "nonrobust"), ("summary_HC3", "HC3")]
    ),
    *(
        make_inference_case(
            name,
            implementations=list_robust_implementations(name),
            compute_reference=partial(compute_reference_robust_errors, name),
        )
        for name in ROBUST_OPTIONS
    ),
    make_inference_case(
        "predict_interval",
        implementations=[
            make_fastml_implementation(
                lambda fitted: fitted[0].predict_interval(fitted[1]),
                setup=lambda data: (fastml.LinearRegression().fit(data.X, data.y), data.X),
            ),
            make_statsmodels_implementation(
                "statsmodels",
                lambda fitted: fitted[0].get_prediction(fitted[1]).conf_int(obs=True),
                setup=fit_statsmodels,
            ),
        ],
        compute_reference=compute_reference_intervals,
    ),
]
