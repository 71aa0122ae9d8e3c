"""Replacement of names in scikit-learn's public modules, as each module is imported."""

import re
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import fastml
from fastml.estimators._patch.report import set_verbose

PUBLIC_NAMES = frozenset(dir(fastml))
_PUBLIC_MODULE = re.compile(r"sklearn\.[a-z]\w*")


def patch_sklearn(verbose: bool = False) -> None:
    """Make later imports from scikit-learn give fastml's version of every name that it has.

    A call that fastml does not support runs scikit-learn's code. Names that are already
    imported into a program do not change.

    Parameters
    ----------
    verbose : bool, default=False
        Whether to print to stderr which calls were accelerated, and why the others were not.

    Examples
    --------
    >>> from fastml import patch_sklearn, unpatch_sklearn
    >>> patch_sklearn()
    >>> from sklearn.linear_model import Ridge
    >>> Ridge
    <class 'fastml.patched.Ridge'>
    >>> unpatch_sklearn()
    """
    set_verbose(verbose)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name, module in sys.modules.copy().items():
        if _PUBLIC_MODULE.fullmatch(name):
            _patch_module(module)


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`. Classes and models that a program already holds still use fastml."""
    set_verbose(False)
    if _FINDER not in sys.meta_path:
        return
    sys.meta_path.remove(_FINDER)
    # Private modules too: they import names from the public ones.
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith("sklearn."):
            for name in vars(module).keys() & PUBLIC_NAMES:
                value = getattr(module, name)
                setattr(module, name, getattr(value, "_sklearn_original", value))


@cache
def find_sklearn_modules() -> dict[str, str]:
    """Map each public name that scikit-learn shares to its module there, without importing it."""
    spec = find_spec("sklearn")
    assert spec and spec.origin
    root = Path(spec.origin).parent
    paths = {path.stem: path for path in root.glob("[a-z]*.py")}
    paths |= {path.parent.name: path for path in root.glob("[a-z]*/__init__.py")}
    return {
        name: f"sklearn.{module_name}"
        for module_name, path in sorted(paths.items())
        for exports in re.findall(r"\n__all__ = \[([^]]*)", path.read_text("utf-8"))
        for name in re.findall(r'"(\w+)"', exports)
        if name in PUBLIC_NAMES
    }


def _patch_module(module: ModuleType) -> None:
    for name in {*vars(module).get("__all__", ())} & PUBLIC_NAMES:
        from fastml.estimators._patch.proxies import get_proxy  # imports scikit-learn

        setattr(module, name, get_proxy(getattr(module, name)))


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if _FINDER in sys.meta_path:  # a lazy loader can outlive the patch
            _patch_module(module)


class _SklearnFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _PUBLIC_MODULE.fullmatch(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


_FINDER = _SklearnFinder()
