"""The installed commands, with their options and arguments.

`--name=` takes a value, `--name=...` is repeatable, `--name=word` is a choice, and `$NAME` is a
variable. Arguments go by their position.
"""

import enum
import pkgutil
import sys
import tomllib
from unittest import mock

import typer
import typer.main

from .facts import REQUIRED, ROOT

_PROGRAMS = ("gpuslice", "gpuslice-extender", "gpuslice-agent")


def current():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    facts = {"scripts": [name for name, main in scripts.items() if pkgutil.resolve_name(main)]}
    for name in _PROGRAMS:
        facts |= of_application(name, application_run_by(name, scripts[name]))
    return facts


def of_application(name, application):
    return _of_command(name, typer.main.get_command(application))


def application_run_by(name, main):
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True) as call,
        mock.patch.multiple(sys, argv=[name], stdout=mock.Mock()),
        mock.patch.multiple("gc", set_threshold=mock.DEFAULT, freeze=mock.DEFAULT),
    ):
        pkgutil.resolve_name(main)()
    return call.call_args.args[0]


def _of_command(name, command):
    own, position = [], 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            position += 1
            words, takes_value = [f"ARGUMENT{position}"], True
        else:
            words, takes_value = parameter.opts + parameter.secondary_opts, not parameter.is_flag
        own += [word + "=" * takes_value for word in words]
        own += [f"{words[0]}={choice}" for choice in _choices(parameter)]
        own += [f"{words[0]}=..."] * (parameter.multiple or parameter.nargs < 0)
        own += [f"${parameter.envvar}"] * bool(parameter.envvar)
        own += [REQUIRED + words[0]] * parameter.required
    facts = {name: own}
    for word, inner in getattr(command, "commands", {}).items():
        facts |= _of_command(f"{name} {word}", inner)
    return facts


def _choices(parameter):
    kind = parameter.type_descriptor.annotation
    kinds = [k for k in (kind, *getattr(kind, "__args__", ())) if isinstance(k, enum.EnumType)]
    return [member.value for each in kinds for member in each]
