"""The classes and functions that `patch_sklearn` installs, under the names that pickles use."""

from importlib import import_module

from fastml.estimators._patch.installation import find_sklearn_modules
from fastml.estimators._patch.proxies import get_proxy


def __getattr__(name: str) -> object:
    if module_name := find_sklearn_modules().get(name):
        return get_proxy(getattr(import_module(module_name), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
