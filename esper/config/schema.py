"""This module defines self-validating settings dataclasses, with help text for each field."""

import difflib
import json
import os
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import Field, dataclass, field, fields, is_dataclass
from inspect import getattr_static
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args, get_origin

from esper.config.spellings import ALIAS_OF
from esper.errors import ConfigError
from esper.files import full_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass(frozen=True)
class Spec:
    """A spec gives a setting's help text and the limits that its value, or each item, must meet."""

    help: str
    within: tuple[float, float] | None = None
    choices: Sequence[Any] = ()
    retired: Sequence[Any] = ()  # former choices, which stored runs may hold
    path: bool = False
    relative: bool = False  # keep a path as given, for its section to resolve
    may_be_empty: bool = False  # accept an empty list


class UnknownSettingError(ConfigError, AttributeError):
    """This error is raised on assigning to an attribute that is not a setting."""


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declare a dataclass field with a description and the limits that `Spec` lists."""
    metadata = {"spec": Spec(help, **limits)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Settings:
    """This base class for settings validates each field's value, and refuses unknown attributes."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for item in fields(self):
            setattr(self, item.name, checked(item, getattr(self, item.name), self.prefix))

    if not TYPE_CHECKING:  # with __setattr__ in view, mypy would accept any attribute

        def __setattr__(self, name, value):
            known = name in vars(self) or name in self._names()
            if not known and not hasattr(getattr_static(self, name, None), "__set__"):
                raise UnknownSettingError(str(self._unknown(name)))
            super().__setattr__(name, value)

    @classmethod
    def build(cls, values: Any) -> Self:
        """Return an instance built from a mapping of settings, with defaults for missing keys."""
        if not isinstance(values, Mapping):
            name = cls.prefix.rstrip(".") or "A config"
            raise ConfigError(f"{name} must be a mapping of settings; got {reprlib.repr(values)}.")
        for key in values:
            if key not in cls._names():
                raise cls._unknown(str(key))
        return cls(**values)

    @classmethod
    def _names(cls) -> list[str]:
        return [item.name for item in fields(cls)]

    @classmethod
    def _unknown(cls, key: str) -> ConfigError:
        known = [*cls._names(), *leaves(cls)]
        return unknown_key(cls.prefix + key, cls.prefix + nearest_key(key, known))


def spec_of(item: Field[Any]) -> Spec:
    """Return the description and limits that a field was declared with."""
    spec: Spec = item.metadata["spec"]
    return spec


def leaves(cls: type[Settings]) -> dict[str, Field[Any]]:
    """Return the dataclass field of every setting in `cls`, nested ones too, by dotted key."""

    def walk(section: Any, prefix: str) -> Iterator[tuple[str, Field[Any]]]:
        for item in fields(section):
            if item.metadata:
                yield prefix + item.name, item
            elif is_dataclass(item.type):
                yield from walk(item.type, f"{prefix}{item.name}.")

    return dict(walk(cls, ""))


def nearest_key(key: str, known: Collection[str]) -> str:
    """Return the valid setting name that is closest to a mistyped one."""
    section, dot, last = key.rpartition(".")
    initials = section + dot + "".join(word[:1] for word in last.split("_"))  # learning_rate: lr
    for wanted in (key, initials):
        if found := [name for name in known if f".{name}".endswith(f".{wanted}")]:
            return found[0]
    return difflib.get_close_matches(key, known, n=1, cutoff=0)[0]


def unknown_key(key: str, nearest: str) -> ConfigError:
    """Return the error for an unknown setting name, with a suggested correction."""
    return ConfigError(f"Unknown key {key!r}. The nearest valid one is {nearest!r}.")


def checked(item: Field[Any], value: Any, prefix: str = "") -> Any:
    """Convert `value` to the field's type, or raise a `ConfigError` that names the field."""
    kind: Any = item.type
    if not item.metadata:
        return value if isinstance(value, kind) else kind.build(value)
    spec = spec_of(item)
    try:
        return _convert(kind, value, spec)
    except ValueError:
        name = prefix + item.name + (f" ({ALIAS_OF[item.name]})" if item.name in ALIAS_OF else "")
        raise ConfigError(f"{name} must be {accepts(item)}; got {reprlib.repr(value)}.") from None


def accepts(item: Field[Any]) -> str:
    """Describe in words the values that a field accepts."""
    return _describe(item.type, spec_of(item))


def _convert(kind: Any, value: Any, spec: Spec) -> Any:
    if isinstance(kind, UnionType):
        usual, other = get_args(kind)  # the second is None or bool
        return value if isinstance(value, other) else _convert(usual, value, spec)
    if get_origin(kind) is list:
        if not isinstance(value, list | tuple) or not (value or spec.may_be_empty):
            raise ValueError
        return [_convert(get_args(kind)[0], entry, spec) for entry in value]
    if get_origin(kind) is dict:
        try:
            return json.loads(json.dumps({**value}, allow_nan=False))  # it is saved as JSON
        except TypeError:
            raise ValueError from None
    if spec.path and value and isinstance(value, str | os.PathLike):
        value = os.fspath(value if spec.relative else full_path(value))
    if kind is str and type(value) is int and str(value) in spec.choices:  # as in precision=32
        value = str(value)
    if kind in (int, float):
        value = _convert_number(kind, value, spec)
    choices = (*spec.choices, *spec.retired)
    if not isinstance(value, kind) or value == "" or (choices and value not in choices):
        raise ValueError
    return value


def _convert_number(kind: type, value: Any, spec: Spec) -> Any:
    low, high = spec.within or (min(spec.choices), max(spec.choices))
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError
    number: Any = value
    if not low <= number <= high or (kind is int and number != int(number)):  # NaN fails too
        raise ValueError
    return kind(number)


def _describe(kind: Any, spec: Spec) -> str:
    if isinstance(kind, UnionType):
        usual, other = get_args(kind)
        return f"{_describe(usual, spec)}, or {'null' if other is NoneType else 'true or false'}"
    if get_origin(kind) is list:
        some = "" if spec.may_be_empty else "one or more "
        return f"a list of {some}items, each {_describe(get_args(kind)[0], spec)}"
    if get_origin(kind) is dict:
        return "a mapping of plain values"
    if spec.choices:
        return "one of " + ", ".join(map(str, spec.choices))
    if spec.within:
        low, high = (f"{bound:,}" if kind is int else f"{bound:g}" for bound in spec.within)
        return f"{'a whole number' if kind is int else 'a number'} from {low} to {high}"
    return "true or false" if kind is bool else "a path" if spec.path else "text"
