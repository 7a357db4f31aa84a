"""Writes the reference pages from the code's help texts and comments. `make docs` runs it."""

import ast
import contextvars
import enum
import inspect
import itertools
import json
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import typer.main
import yaml
from prometheus_client import CollectorRegistry

from extender.metrics.registry import Metrics
from gpuslice.autoscaling.pools import Pool
from gpuslice.kube.faults import report_faults_to
from gpuslice.objects import names
from gpuslice.runtime.metricchoice import ChosenMetrics
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from gpuslice.simulation.fleet import GpuGroup, NodeGroup
from gpuslice_cli.doctor.findings import FIXES
from nodeagent.core.settings import NodeSettings
from nodeagent.loops.idle.timers import IdleMetrics
from nodeagent.metrics import Counters, GpuMetrics, IdleCounters
from tests.docs.markdown import GENERATED, ROOT, words_by_hand
from tests.released.commands import application_run_by

_CHART = ROOT / "deploy/chart"


def _prose(text):
    """Keeps Markdown from reading a help text's * and < as markup."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = (re.sub(r"([*<])", r"\\\1", part) for part in parts[::2])
    return "`".join(parts)


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _code(*words):
    return ", ".join(f"`{word}`" for word in words)


def _default(value):
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or value in ("", [], {}, ()):
        return ""
    return _code(json.dumps(value) if isinstance(value, bool | list | dict) else value)


def _comment_above(lines, number):
    """Returns the comment that ends just before that line, which counts from 1."""
    above = (line.strip() for line in reversed(lines[: number - 1]))
    comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
    return _prose(" ".join(line.lstrip("#:") for line in reversed(comment)))


def annotations():
    """A comment `# == Title` begins a table, and a comment `#:` describes the name below it."""
    lines = Path(names.__file__).read_text().splitlines()
    tables = {}
    for number, line in enumerate(lines, 1):
        if line.startswith("# == "):
            rows = tables[line.removeprefix("# == ")] = []
        elif (constant := re.match(r"(\w+) = ", line)) and lines[number - 2].startswith("#:"):
            rows.append([_code(getattr(names, constant[1])), _comment_above(lines, number)])
    yield "# Annotations and other names"
    yield "[Requests](requests.md) has the units, and the other spellings that work."
    for title, rows in tables.items():
        yield from (f"## {title}", _table(["Name", "Meaning"], rows))


def command_of(program):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    return typer.main.get_command(application_run_by(program, scripts[program]))


def _parameter(parameter):
    if parameter.param_type_name == "argument":
        spelling = _code((parameter.metavar or parameter.name).upper())
        if parameter.nargs == -1:
            spelling = _code(f"[{parameter.metavar}]...")
    else:
        value = f" {parameter.metavar}" if parameter.metavar else ""
        spelling = _code(*(word + value for word in parameter.opts + parameter.secondary_opts))
    meaning = _prose(parameter.help or "")
    if isinstance(parameter.default, enum.Enum):
        meaning += f" The choices are {_code(*(each.value for each in type(parameter.default)))}."
    if parameter.envvar:
        meaning += f" The variable `{parameter.envvar}` sets it too."
    default = "Required" if parameter.required else _default(parameter.default)
    return spelling, default, meaning.strip()


def _described(title, command, leave_out=()):
    yield f"## `{title}`"
    yield from map(_prose, command.help.split("\n\n"))
    rows = [_parameter(each) for each in command.params if not each.hidden]
    if own := [row for row in rows if row not in leave_out]:
        yield _table(["Option", "Default", "Meaning"], own)
    if common := [row[0].split("`")[1].split()[0] for row in rows if row in leave_out]:
        yield f"It takes {_code(*common)} [as usual](#common-options)."


def commands():
    by_name = command_of("gpuslice").commands
    rows = [_parameter(each) for each in by_name["pods"].params]
    yield "# Commands"
    yield "[Output](output.md) describes the exit status and the JSON."
    yield from ("## Common options", _table(["Option", "Default", "Meaning"], rows))
    for name, command in by_name.items():
        yield from _described(f"gpuslice {name}", command, leave_out=rows)


def options():
    yield "# Options of the extender and the agent"
    yield "The chart sets these from [its values](values.md)."
    for program in ("gpuslice-extender", "gpuslice-agent"):
        yield from _described(program, command_of(program))


def _values(node, defaults, lines, prefix=""):
    """A map has rows for its keys if any of them has a comment, and otherwise one row."""
    for key, inner in node.value:
        name, default = prefix + key.value, defaults[key.value]
        is_map = isinstance(inner, yaml.MappingNode) and not inner.flow_style
        if is_map and any(_comment_above(lines, k.start_mark.line + 1) for k, _ in inner.value):
            yield from _values(inner, default, lines, f"{name}.")
        else:
            yield _code(name), _default(default), _comment_above(lines, key.start_mark.line + 1)


def values():
    text = (_CHART / "values.yaml").read_text()
    lines = text.splitlines()
    yield from ("# Chart values", _comment_above(lines, lines.index("") + 1))
    rows = _values(yaml.compose(text), yaml.safe_load(text), lines)
    yield _table(["Value", "Default", "Meaning"], rows)


def _keys(title, struct):
    source = inspect.getsource(struct)
    body = ast.parse(source).body[0].body
    line_of = {each.target.id: each.lineno for each in body if isinstance(each, ast.AnnAssign)}
    rows = []
    for field in msgspec.structs.fields(struct):
        made = field.default_factory
        default = field.default if made is msgspec.NODEFAULT else made()
        shown = "Required" if field.required else _default(default)
        meaning = _comment_above(source.splitlines(), line_of[field.name])
        rows.append([_code(field.encode_name), shown, meaning])
    yield f"## {title}"
    yield from map(_prose, struct.__doc__.split("\n\n"))
    yield _table(["Key", "Default", "Meaning"], rows)


def settings():
    yield "# Settings, pools and fleet files"
    yield from _keys("Settings of the agent", NodeSettings)
    yield from _keys("A pool", Pool)
    yield from _keys("Nodes in a fleet file", NodeGroup)
    yield from _keys("GPUs in a pool or a fleet file", GpuGroup)


def _metrics(registry):
    for collector in registry._collector_to_names:
        for family in collector.collect():
            labels = getattr(collector, "_labelnames", ()) or getattr(family, "_labelnames", ())
            name = family.name + "_total" * (family.type == "counter")
            meaning = _prose(family.documentation).removesuffix(".") + "."
            if not name.startswith("process_"):
                yield _code(name), family.type, _code(*labels), meaning


def _alerts():
    for group in yaml.safe_load((_CHART / "files/alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            text = "{summary}. {description}".format(**rule["annotations"])
            text = re.sub(r"{{ \$labels\.(\w+) }}", lambda label: label[1].upper(), text)
            yield _code(rule["alert"]), rule["for"], _prose(re.sub(r"{{ \$value.*?}}", "N", text))


def metrics():
    extender = Metrics(Placer(Rules("packed")), as_hami=True)
    extender.snapshot()
    agent = CollectorRegistry()
    Counters(agent)
    IdleCounters(agent)
    agent.register(GpuMetrics("node", 1, ChosenMetrics(agent, None), as_hami=True))
    agent.register(IdleMetrics("node", SimpleNamespace(by_uid={})))
    yield "# Metrics and alerts"
    yield (
        "[Monitoring](../tasks/monitoring.md) says how to collect these. Both programs also export "
        "the usual `process_` metrics. Those with `hami_` need `monitoring.hamiMetrics`. "
        "In a ratio of cores, a whole GPU is 1. A figure that is unknown has no sample."
    )
    for title, registry in (("The extender", extender.registry), ("The agent", agent)):
        contextvars.copy_context().run(report_faults_to, None, registry)
        yield f"## {title}"
        yield _table(["Metric", "Type", "Labels", "Meaning"], sorted(_metrics(registry)))
    yield from ("## Alerts", _table(["Alert", "After", "Message"], _alerts()))


def checks():
    yield "# The checks of `gpuslice doctor`"
    yield "Each finding names its check, says what is wrong, and gives this fix."
    yield _table(["Check", "Fix"], ([_code(name), _prose(fix)] for name, fix in FIXES.items()))


def pages():
    return {
        ROOT / f"docs/reference/{page.__name__}.md": "\n\n".join([GENERATED, *page()]) + "\n"
        for page in (annotations, commands, options, values, settings, metrics, checks)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    print(f"The manual has {sum(words_by_hand().values())} words that are written by hand.")
