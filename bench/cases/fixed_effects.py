"""Three absorbed effects with clustered errors, against pyfixest."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import lsmr
from sklearn.preprocessing import OneHotEncoder

import fastml
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.tables import FLIGHTS, make_table
from bench.data import Dataset

FLIGHTS_BY_PLANE = FLIGHTS._replace(level_counts={"carrier": 16, "dest": 104, "tailnum": 4_037})


def make_workers(shape):
    """Return four years of each worker, who is at another firm in 15% of them."""
    rng, n = np.random.default_rng(0), shape.n
    worker, year = np.divmod(np.arange(n), 4)
    usual_firms, other_firms = rng.integers(n // 80 + 2, size=(2, n))
    firm = np.where(rng.random(n) < 0.15, other_firms, usual_firms[worker])
    X = pd.DataFrame({f"x{j}": rng.normal(size=n) + np.sin(firm) for j in range(shape.d - 3)})
    y = X.to_numpy().sum(axis=1) + np.cos(firm) + np.sin(worker) + rng.normal(size=n)
    X = X.assign(worker=worker, year=year, firm=firm)
    return Dataset(X, X, y)


def fit_fastml(data):
    """The last three columns are absorbed, and the last one holds the clusters."""
    model = fastml.LinearRegression(absorb=[-3, -2, -1]).fit(data.X, data.y)
    return model.summary(data.X, data.y, cov_type="cluster", groups=data.X.columns[-1]).coef


def fit_pyfixest(table):
    import pyfixest

    *names, target = table.columns
    formula = f"{target} ~ {' + '.join(names[:-3])} | {' + '.join(names[-3:])}"
    with warnings.catch_warnings(action="ignore"):  # about singletons
        return pyfixest.feols(formula, table, vcov={"CRV1": names[-1]}).coef().to_numpy()


def compute_reference_coef(data):
    """Return the coefficients of the residuals from LSMR on the indicators."""
    indicators = sparse.csr_array(OneHotEncoder().fit_transform(data.X.iloc[:, -3:]))
    indicators = indicators @ sparse.diags_array(indicators.sum(axis=0) ** -0.5)
    solve = partial(lsmr, indicators, atol=1e-10, btol=1e-10, maxiter=10_000)
    columns = *data.X.iloc[:, :-3].to_numpy(float).T, data.y
    within = np.column_stack([column - indicators @ solve(column)[0] for column in columns])
    return np.linalg.lstsq(within[:, :-1], within[:, -1])[0]


make_absorb_case = partial(
    Case,
    implementations=[
        make_fastml_implementation(fit_fastml),
        Implementation(
            "pyfixest",
            fit_pyfixest,
            setup=lambda data: data.X.assign(y=data.y),
            required_module="pyfixest",
        ),
    ],
    compute_reference=compute_reference_coef,
    get_targets=lambda shape: [Target(5 if shape == FLIGHTS_BY_PLANE.make_shape() else 2)],
    tolerance=1e-5,
)

CASES = [
    make_absorb_case(
        "absorb_flights",
        make_data=partial(make_table, FLIGHTS_BY_PLANE),
        shapes={"targets": [FLIGHTS_BY_PLANE.make_shape(), FLIGHTS_BY_PLANE.make_shape(3_000)]},
    ),
    make_absorb_case(
        "absorb_workers",
        make_data=make_workers,
        shapes={"targets": [Shape(1_000, 5, "pandas"), Shape(400_000, 5, "pandas")]},
    ),
]
