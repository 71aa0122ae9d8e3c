import pytest

import fastml


@pytest.fixture
def read_report(capsys):
    """Patch scikit-learn for one test, and return a function that reads the new report lines."""
    fastml.patch_sklearn(verbose=True)
    yield lambda: capsys.readouterr().err
    fastml.unpatch_sklearn()
