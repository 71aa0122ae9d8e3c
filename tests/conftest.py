"""Settings and fixtures shared by all tests."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

NIST = Path(__file__).resolve().parents[2] / "shared" / "nist"

# The first example of a property may compile a kernel, so time limits would only add flakiness.
settings.register_profile(
    "fastml",
    derandomize=True,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("fastml")


@pytest.fixture(scope="session")
def nist():
    """Load a NIST reference set, as in ``nist("linear", "Filip")``; skip if it is absent."""

    def load(kind, name):
        if not NIST.is_dir():
            pytest.skip(f"NIST reference data not found in {NIST}")
        return json.loads((NIST / kind / f"{name}.json").read_text(encoding="utf-8"))

    return load
