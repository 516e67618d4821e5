"""Write docs/settings.md and docs/python.md from the source: `python docs/reference.py`."""

import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field
from functools import reduce
from itertools import groupby
from pathlib import Path

import griffe

import esper.config
from esper.config.schema import accepts, leaves, spec_of

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by `python docs/reference.py`. Change the source, and run that. -->"

SETTINGS = """\
# Settings

The keys of `esper-train`, which are also the attributes of `TrainingConfig`. The defaults are the
bare ones, before any preset. [Configuration](configuration.md) says how to set them."""

PYTHON = """\
# Python API

These names, the [settings](settings.md), the four commands and the [files](files.md) keep working
from release to release. Everything else in the package is internal. A script that calls them needs
no `if __name__ == "__main__"`.

For their use, see [growing a model](growing.md), [your own parts](extending.md),
[comparing policies](baselines.md#esper-eval) and [resuming](reliability.md)."""


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    parts, shared = [NOTICE, SETTINGS], leaves(esper.config.TrainingConfig)
    ordered = sorted(shared.items(), key=lambda setting: _section(setting[0]))
    for section, settings in groupby(ordered, key=lambda setting: _section(setting[0])):
        parts += [f"## {section or 'The run'}", _settings_table(dict(settings))]
    commands = {"esper-eval": esper.config.EvalConfig, "esper-grow": esper.config.GrowConfig}
    for command, config in commands.items():
        own = {key: item for key, item in leaves(config).items() if not _section(key)}
        sections = dict.fromkeys(f"`{key.split('.')[0]}.*`" for key in leaves(config) if "." in key)
        parts += [f"## {command}", f"It takes {', '.join(sections)}, as above, and these."]
        parts.append(_settings_table(own))
    return "\n\n".join(parts) + "\n"


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _settings_table(settings: dict[str, Field]) -> str:
    rows = []
    for key, item in settings.items():
        default = item.default_factory() if item.default is MISSING else item.default
        value = json.dumps(default, separators=(",", ":")).replace('"', "")
        meaning = re.sub(r"[\w.]*_target_", r"`\g<0>`", spec_of(item).help)
        rows.append([f"`{key}`", f"`{value}`", meaning, accepts(item)])
    return _table(["key", "default", "meaning", "accepts"], rows)


def python_page() -> str:
    """Return the text of docs/python.md. It parses the source, so it needs no extra installed."""
    package = griffe.load("esper", search_paths=[DOCS.parent], docstring_parser="google")
    modules = [package]
    if integrations := package.members.get("integrations"):
        modules += [each for _, each in sorted(integrations.modules.items()) if each.exports]
    public = {
        f"{module.path}.{name}": module[name]
        for module in modules
        for name in sorted(module.exports or esper.__all__, key=str.lower)
    }
    index = [
        [f"[`{name}`](#{name.replace('.', '').lower()})", _summary(each)]
        for name, each in public.items()
    ]
    parts = [NOTICE, PYTHON, _table(["name", "what it is"], index)]
    for name, each in public.items():
        parts += [f"## {name}", *_entry(each)]
        for member in each.all_members.values() if each.is_class else ():
            if member.docstring and not member.name.startswith("_"):
                parts += [f"### {each.name}.{member.name}", *_entry(member)]
    return "\n\n".join(parts) + "\n"


def _summary(public: griffe.Object) -> str:
    return public.docstring.value.split("\n\n")[0] if public.docstring else ""


def _entry(public: griffe.Object) -> Iterator[str]:
    sections = public.docstring.parse(warnings=False) if public.docstring else []
    kinds = [section.kind.value for section in sections]
    # TrainingConfig's arguments are the settings, which have a page of their own.
    if public.is_function or ("parameters" in kinds and public.name != "TrainingConfig"):
        yield f"`{public.name}({_arguments(public)})`"
    if public.is_class and any(str(base).endswith("Enum") for base in public.bases):
        members = [name for name in public.attributes if name.isupper()]
        yield "Members: " + ", ".join(f"`{name}`" for name in members) + "."
    for kind, section in zip(kinds, sections, strict=True):
        if kind == "text":
            yield section.value
        elif kind in ("parameters", "attributes"):
            rows = [[f"`{each.name}`", each.description] for each in section.value]
            yield _table(["attribute" if kind == "attributes" else "argument", "meaning"], rows)
        elif kind == "raises":
            yield from (f"Raises `{each.annotation}`: {each.description}" for each in section.value)
        elif kind in ("returns", "yields"):
            yield f"{kind.title()}: " + " ".join(each.description for each in section.value)
        else:
            raise SystemExit(f"The docstring of {public.path} has a section of {kind}.")


def _arguments(public: griffe.Function | griffe.Class) -> str:
    stars = {"variadic positional": "*", "variadic keyword": "**"}
    names = []
    for each in public.parameters:
        kind = each.kind.value
        if kind == "keyword-only" and not any(name.startswith("*") for name in names):
            names.append("*")
        names.append(stars[kind] + each.name if kind in stars else each.name + _default(each))
    return ", ".join(name for name in names if name not in ("self", "cls"))


def _default(parameter: griffe.Parameter) -> str:
    """Format an argument's default, with a setting such as `GrowConfig.seed` given as its value."""
    if parameter.default is None:
        return ""
    path = str(parameter.default).split(".")
    if path[0] in esper.config.__all__:
        return f"={reduce(getattr, path, esper.config)!r}"
    return f"={parameter.default}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


PAGES = {"settings.md": settings_page, "python.md": python_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write(), encoding="utf-8")
