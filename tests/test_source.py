"""`inspect` finds the source of public names, although their `__module__` is "fastml"."""

import inspect
import re
from pathlib import Path

import pytest

import fastml

PACKAGE_SOURCE = "".join(path.read_text("utf-8") for path in Path(fastml.__path__[0]).rglob("*.py"))


@pytest.mark.parametrize("name", fastml.__all__)
def test_getsource_returns_the_definition(name):
    public = getattr(fastml, name)
    source = inspect.getsource(public)
    assert re.match(rf"(@.*\n)*(class|def) {name}\b", source)
    assert source in PACKAGE_SOURCE
    assert public.__module__ == "fastml"
