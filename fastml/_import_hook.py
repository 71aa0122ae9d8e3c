"""Registration with threadpoolctl once it is imported, since it takes longer to import than fastml.

Registering on first use would be too late for a first use inside `threadpool_limits`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        import_module("fastml._resources")


class _ThreadpoolctlFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "threadpoolctl" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


if "threadpoolctl" in sys.modules:
    import_module("fastml._resources")
else:
    sys.meta_path.insert(0, _ThreadpoolctlFinder())
