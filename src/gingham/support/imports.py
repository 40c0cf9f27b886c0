"""Running code just before or after a module is imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], object]


def before_import(name: str, action: Action) -> None:
    """Calls `action` when the module is about to run, or never if it has been imported."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Hook(name, before=action))


def after_import(name: str, action: Action) -> None:
    """Calls `action` once the module has run, or now if its import has already begun."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Hook(name, after=action))


class _Hook(MetaPathFinder):
    """A finder that leaves the search to those after it, and wraps the loader that they give."""

    def __init__(self, name: str, before: Action = object, after: Action = object) -> None:
        self.name, self.before, self.after = name, before, after

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _HookedLoader(spec.loader, self)
                return spec
        return None


class _HookedLoader(Loader):
    def __init__(self, loader: Loader, hook: _Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        self._hook.before()
        self._loader.exec_module(module)
        # Not sooner, since a failed import may be tried again. Not in place, since another thread
        # may be going through the list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._hook]
        self._hook.after()
