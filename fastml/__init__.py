"""Fast, accurate regression and dimensionality reduction.

Each public name loads its module on first use, so importing fastml compiles nothing, and the
functions never import scikit-learn. `__init__.pyi` lists the names.
"""

import ast
from importlib import import_module
from pkgutil import get_data
from typing import Any

from fastml import _import_hook  # noqa: F401

_MODULES = {
    alias.name: line.module
    for line in ast.parse(get_data(__name__, "__init__.pyi")).body
    if line.module
    for alias in line.names
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "plot":  # an extra, so not in __all__
        return import_module("fastml.plot")
    if name not in _MODULES:
        raise AttributeError(f"module 'fastml' has no attribute {name!r}")
    public = globals()[name] = getattr(import_module(f"fastml.{_MODULES[name]}"), name)
    if not isinstance(public, type):  # `publish_class` does this for classes
        public.__module__ = __name__  # for pickles, as of a `SelectKBest(fastml.f_classif)`
    return public


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: object) -> None:
    """Patch scikit-learn on ``%load_ext fastml``."""
    __getattr__("patch_sklearn")()


def unload_ipython_extension(shell: object) -> None:
    """Undo the patch on ``%unload_ext fastml``."""
    __getattr__("unpatch_sklearn")()
