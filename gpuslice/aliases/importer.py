"""Adds the old names to each module as it is imported, and finds a module by its old path.

An old name is the same object as the new one, so isinstance and pickle do not tell them apart.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from gpuslice.aliases.table import MODULES, MOVED, NAMES, PARAMETERS

_OLD_PATHS = {new: old for old, new in MODULES.items()}
_CHANGED = {*_OLD_PATHS, *MOVED, *NAMES, *PARAMETERS}


class Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _OldPathLoader())
        if name in _CHANGED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _AliasingLoader(name, spec.origin)
            return spec
        return None


class _OldPathLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _AliasingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        package, _, name = _OLD_PATHS.get(self.name, "").rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], name, module)
        if moved := MOVED.get(self.name):
            vars(module)["__getattr__"] = functools.partial(_find_moved, module, moved)
        for old, new in NAMES.get(self.name, {}).items():
            owner, name = _owner_of(module, old)
            if owner is module:
                setattr(module, name, getattr(module, new))
            else:
                _alias_member(owner, name, new)
        for function, keywords in PARAMETERS.get(self.name, {}).items():
            owner, name = _owner_of(module, function)
            setattr(owner, name, _with_old_keywords(getattr(owner, name), keywords))


def _find_moved(module: ModuleType, moved: Mapping[str, str], name: str) -> Any:
    """Only when it is asked for, since its new module may import this one."""
    if name == "__all__":
        return [*(own for own in vars(module) if not own.startswith("_")), *moved]
    if name not in moved:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(moved[name])


def _owner_of(module: ModuleType, dotted: str) -> tuple[Any, str]:
    kind, _, name = dotted.rpartition(".")
    return getattr(module, kind) if kind else module, name


def _alias_member(kind: Any, old: str, new: str) -> None:
    if not inspect.isfunction(method := getattr(kind, new, None)):
        setattr(kind, old, property(attrgetter(new), lambda self, to: setattr(self, new, to)))
        return
    setattr(kind, old, method)
    earlier = vars(kind).get("__init_subclass__")

    def on_subclass(subclass: Any, /, **options: Any) -> None:
        """Our code calls the new name, and must reach a method that overrides the old one."""
        base = (
            earlier.__get__(None, subclass) if earlier else super(kind, subclass).__init_subclass__
        )
        base(**options)
        if old in vars(subclass) and new not in vars(subclass):
            setattr(subclass, new, vars(subclass)[old])

    kind.__init_subclass__ = classmethod(on_subclass)


def _with_old_keywords(function: Callable[..., Any], keywords: Mapping[str, str]) -> Any:
    def translated(given: dict[str, Any]) -> dict[str, Any]:
        # dataclasses.replace passes a field under its new name as well, so the old one wins.
        return {name: value for name, value in given.items() if name not in keywords} | {
            new: given[old] for old, new in keywords.items() if old in given
        }

    def call(*arguments: Any, **given: Any) -> Any:
        return function(*arguments, **translated(given))

    async def call_async(*arguments: Any, **given: Any) -> Any:
        return await function(*arguments, **translated(given))

    wrapper: Any = call_async if inspect.iscoroutinefunction(function) else call
    signature, old_names = inspect.signature(function), {new: old for old, new in keywords.items()}
    functools.update_wrapper(wrapper, function)
    wrapper.__signature__ = signature.replace(
        parameters=[
            each.replace(name=old_names.get(name, name))
            for name, each in signature.parameters.items()
        ]
    )
    return wrapper
