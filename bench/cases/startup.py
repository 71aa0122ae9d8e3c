"""Startup: the total run time of a new Python process that imports a library and runs a job.

The kernels are in the disk cache, as in a wheel, except in the "uncached" cases.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN

SHAPES = {"targets": [Shape(1_000, 10)]}

# Each script ends in an assertion, so exit status 0 means a correct result.
DATA_SCRIPT = """
import numpy as np
X = np.random.default_rng(0).normal(size=({n}, {d}))
y, labels = X.sum(axis=1), np.arange(len(X)) % 3
"""
ASSERT_NO_SKLEARN = "\nimport sys; assert 'sklearn' not in sys.modules"
IMPORT_SCRIPT = "import fastml" + ASSERT_NO_SKLEARN
LINEAR_FIT_SCRIPT = (
    DATA_SCRIPT + "import fastml; assert np.allclose(fastml.linear_fit(X, y).coef, 1)"
)
REGRESSION_SCRIPT = (
    DATA_SCRIPT + "assert np.allclose(library.LinearRegression().fit(X, y).coef_, 1)"
)
PCA_SCRIPT = DATA_SCRIPT + "assert np.allclose(library.PCA().fit(X).mean_, X.mean(axis=0))"
LDA_SCRIPT = DATA_SCRIPT + (
    "means = library.LinearDiscriminantAnalysis().fit(X, labels).means_\n"
    "assert np.allclose(means[0], X[::3].mean(axis=0))"
)
IMPORT_FASTML = "import fastml as library"
TABLE_SCRIPT = (
    DATA_SCRIPT
    + """
import pandas as pd
table = pd.DataFrame(X).add_prefix("x").assign(level=np.array(["a", "b", "c"])[labels])
y += labels + np.sin(np.arange(len(y))) / 100
"""
)
ASSERT_TABLE_FIT = "assert np.allclose(model.predict(table), y, atol=0.1)"
# Each job runs between TABLE_SCRIPT and ASSERT_TABLE_FIT. scikit-learn has no summary.
FASTML_TABLE_JOB = """
from fastml import LinearRegression
model = LinearRegression().fit(table, y)
assert "level[b]" in str(model.summary())
"""
GLUM_TABLE_JOB = """
from glum import GeneralizedLinearRegressor
table = table.astype(dict(level="category"))
model = GeneralizedLinearRegressor(alpha=0, drop_first=True).fit(table, y)
assert "level[b]" in str(model.coef_table(table, y))
"""
SKLEARN_TABLE_JOB = """
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
encoder = make_column_transformer((OneHotEncoder(drop="first"), ["level"]), remainder="passthrough")
model = make_pipeline(encoder, LinearRegression()).fit(table, y)
"""
PIPELINE_SCRIPT = DATA_SCRIPT + (
    "model = make_pipeline(StandardScaler(), Ridge())\n"
    "assert min(*cross_val_score(model, X, y), model.fit(X, y).score(X, y)) > 0.999"
)
FASTML_PIPELINE_IMPORTS = "from fastml import Ridge, StandardScaler, cross_val_score, make_pipeline"
SKLEARN_PIPELINE_IMPORTS = """
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
"""
FIRST_SCRIPT_TARGET = Target(1 / 1.25)


def run_script(script, shape, **environment):
    command = [sys.executable, "-c", script.format(n=shape.n, d=shape.d)]
    # An installed package has bytecode, so a checkout must be allowed to write its own.
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    return subprocess.run(command, env=os.environ | environment).returncode


def run_uncached(script, shape):
    with tempfile.TemporaryDirectory() as cache_directory:
        return run_script(script, shape, NUMBA_CACHE_DIR=cache_directory)


def run_table_job(job, shape):
    return run_script(TABLE_SCRIPT + job + ASSERT_TABLE_FIT, shape)


def make_startup_case(name, target, *implementations, quick_shapes=SHAPES):
    return Case(
        f"startup_{name}",
        lambda shape: shape,
        implementations,
        SHAPES,
        quick_shapes=quick_shapes,
        get_targets=lambda shape: [target],
        compute_reference=lambda shape: 0,
        compute_error=lambda exit_status, expected: float(exit_status != expected),
    )


def make_uncached_case(name, script):
    implementation = make_fastml_implementation(
        partial(run_uncached, IMPORT_FASTML + script), needs_warmup=False
    )
    return make_startup_case(f"uncached_{name}", Target(seconds=4), implementation, quick_shapes={})


CASES = [
    make_startup_case(
        "import",
        Target(seconds=0.6),
        make_fastml_implementation(partial(run_script, IMPORT_SCRIPT)),
    ),
    make_startup_case(
        "function",
        Target(1),
        make_fastml_implementation(partial(run_script, LINEAR_FIT_SCRIPT + ASSERT_NO_SKLEARN)),
        Implementation("import sklearn", partial(run_script, "import sklearn")),
        quick_shapes={},
    ),
    make_startup_case(
        "estimator",
        FIRST_SCRIPT_TARGET,
        make_fastml_implementation(partial(run_script, IMPORT_FASTML + REGRESSION_SCRIPT)),
        Implementation(
            SKLEARN,
            partial(run_script, "import sklearn.linear_model as library" + REGRESSION_SCRIPT),
        ),
        quick_shapes={},
    ),
    make_startup_case(
        "table_summary",
        FIRST_SCRIPT_TARGET,
        make_fastml_implementation(partial(run_table_job, FASTML_TABLE_JOB)),
        Implementation("glum", partial(run_table_job, GLUM_TABLE_JOB), required_module="glum"),
        Implementation(SKLEARN, partial(run_table_job, SKLEARN_TABLE_JOB)),
        quick_shapes={},
    ),
    make_startup_case(
        "pipeline_cross_val_score",
        FIRST_SCRIPT_TARGET,
        make_fastml_implementation(partial(run_script, FASTML_PIPELINE_IMPORTS + PIPELINE_SCRIPT)),
        Implementation(SKLEARN, partial(run_script, SKLEARN_PIPELINE_IMPORTS + PIPELINE_SCRIPT)),
        quick_shapes={},
    ),
    make_uncached_case("LinearRegression", REGRESSION_SCRIPT),
    make_uncached_case("PCA", PCA_SCRIPT),
    make_uncached_case("LDA", LDA_SCRIPT),
]
