"""Run the examples of public names, which doctest skips because their `__module__` is `fastml`."""

import doctest

import pytest

import fastml


@pytest.mark.parametrize("name", fastml.__all__)
def test_docstring_examples(name):
    api_object = getattr(fastml, name)
    assert api_object.__doc__
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for examples in doctest.DocTestFinder().find(api_object, name, module=False, globs={}):
        assert not runner.run(examples).failed
