"""The names of annotations, resources and other things in a cluster, wherever they are defined."""

import importlib
import pkgutil
import re

_PACKAGES = ("gpuslice", "extender", "nodeagent", "gpuslice_cli")
_QUALIFIED = re.compile(r"[a-z0-9.]+\.(io|com)/[\w./=-]*")


def current():
    found = set()
    for module in _modules():
        is_all_names = module.__name__.endswith(".names")
        for name, value in vars(module).items():
            if name.isupper() and not name.startswith("_"):
                found.update(t for t in _texts(value) if is_all_names or _QUALIFIED.fullmatch(t))
    return dict.fromkeys(sorted(found), ())


def _modules():
    for package in map(importlib.import_module, _PACKAGES):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if found.module_finder.find_spec(found.name).origin.endswith(".py"):
                yield importlib.import_module(found.name)


def _texts(value):
    values = value if isinstance(value, tuple | list | dict | set | frozenset) else [value]
    return [each for each in values if isinstance(each, str)]
