"""Pickles reference only public names, and those of every release give their recorded outputs."""

import io
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
from models import make_sample
from numpy.testing import assert_allclose
from stored_samples import INPUT_FORMATS, list_operations, predict_rows, record_samples

import fastml

FIXTURE_DIRECTORY = Path(__file__).with_name("stored")
# These transforms are iterative, so their rounding depends on the CPU.
TOLERANCES = {"TSNE": 0.05, "MDS": 1e-3}
DEFAULT_TOLERANCE, FLOAT32_TOLERANCE = 1e-6, 1e-5


class PublicNameUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_public = module == "fastml" and name in fastml.__all__
        is_argument = (module, name) == ("models", "growth")
        is_array = module.partition(".")[0] in ("builtins", "numpy") or "scipy.sparse" in module
        assert is_public or is_argument or is_array, f"A pickle references {module}.{name}."
        return super().find_class(module, name)


def load_pickle(content):
    return PublicNameUnpickler(io.BytesIO(content)).load()


def load_fixture(name):
    return load_pickle(lzma.decompress((FIXTURE_DIRECTORY / f"{name}.pickle.xz").read_bytes()))


def assert_matches(actual, expected, tolerance, label):
    scale = np.abs(np.asarray(expected, float)).max(where=np.isfinite(expected), initial=0)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)


def check_record(label, content, X, y, input_format, outputs):
    tolerance = FLOAT32_TOLERANCE if X.dtype == np.float32 else DEFAULT_TOLERANCE
    tolerance = TOLERANCES.get(label.split()[0], tolerance)
    operations = list_operations(load_pickle(content), INPUT_FORMATS[input_format](X), y)
    for name, expected in outputs.items():
        assert_matches(operations[name](load_pickle(content)), expected, tolerance, name)


RELEASE_RECORDS = load_fixture("0.1.0-release")


@pytest.mark.parametrize("round_trip", [False, True])
@pytest.mark.parametrize("label", RELEASE_RECORDS)
def test_release_pickle_gives_its_recorded_outputs(label, round_trip):
    content, *record = RELEASE_RECORDS[label]
    check_record(label, pickle.dumps(load_pickle(content)) if round_trip else content, *record)


def compute_prerelease_outputs(stored, X, y):
    """Return the outputs that the fixture "0.1.0" holds, in its order."""
    if isinstance(stored, fastml.Moments):
        return [stored.mean, (stored + fastml.Moments.of(X)).covariance()]
    outputs = [predict_rows(stored, X)]
    if hasattr(stored, "predict_interval") and not isinstance(stored, fastml.NonlinearRegression):
        outputs += [stored.summary().std_errors, stored.predict_interval(X)]
    if hasattr(stored, "partial_fit"):
        outputs.append(predict_rows(stored.partial_fit(X, y), X))
    return outputs


def test_prerelease_pickles_give_their_recorded_outputs():
    for label, (content, X, y, outputs) in load_fixture("0.1.0").items():
        actual_outputs = compute_prerelease_outputs(load_pickle(content), X, y)
        for actual, expected in zip(actual_outputs, outputs, strict=True):
            assert_matches(actual, expected, TOLERANCES.get(label, DEFAULT_TOLERANCE), label)


def test_current_pickles_reference_public_names_and_keep_their_outputs():
    for label, (content, X, y, input_format, outputs) in record_samples().items():
        assert outputs
        if label in RELEASE_RECORDS:
            assert outputs.keys() >= RELEASE_RECORDS[label][-1].keys(), label
        used = load_pickle(content)
        for name in outputs.keys() - {"partial_fit", "merge"}:  # these fill every cache
            list_operations(used, INPUT_FORMATS[input_format](X), y)[name](used)
        check_record(label, pickle.dumps(used), X, y, input_format, outputs)


def test_functions_and_their_results_have_public_names():
    X, y = make_sample(fastml.Ridge())
    fits = fastml.linear_fit(X, y), fastml.LinearRegression().fit(X, y).summary()
    for result in (*fits, fastml.pca(X), fastml.lda(X, y > 0), fastml.scatter(X, y > 0)):
        assert type(load_pickle(pickle.dumps(result))) is type(result)
    # `SelectKBest` stores its score function.
    assert load_pickle(pickle.dumps(fastml.f_classif)) is fastml.f_classif


def test_user_attributes_survive_migration():
    assert load_pickle(RELEASE_RECORDS["Ridge edited"][0]).user_note == 7


@pytest.mark.parametrize(
    "stored", [fastml.Ridge(), fastml.Moments.of([[1.0]])], ids=["Ridge", "Moments"]
)
def test_newer_format_version_raises(stored):
    state = stored.__getstate__() | {"_format_version": 2}
    with pytest.raises(pickle.UnpicklingError, match=r"format version 2.*up to version 1"):
        type(stored).__new__(type(stored)).__setstate__(state)
