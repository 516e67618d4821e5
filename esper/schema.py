"""Dataclasses that check their own fields, and say in one line what a field accepts."""

import difflib
import json
import os
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, get_args, get_origin

from esper.errors import ConfigError
from esper.files import full_path


@dataclass(frozen=True)
class Spec:
    """What a setting means and accepts. For a list, `within` and `choices` bind its items."""

    help: str
    within: tuple[float, float] | None = None
    choices: Sequence[Any] = ()
    key: str | None = None  # the name on the command line, where it differs from the field's
    path: bool = False


def setting(default: Any, help: str, **limits: Any) -> Any:
    metadata = {"spec": Spec(help, **limits)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Settings:
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for item in fields(self):
            setattr(self, item.name, checked(item, getattr(self, item.name), self.prefix))

    @classmethod
    def build(cls, values: Any) -> Self:
        """Make the settings from a mapping of field names; those left out keep their defaults."""
        if not isinstance(values, Mapping):
            name = cls.prefix.rstrip(".") or "A config"
            raise ConfigError(f"{name} must be a mapping of settings; got {reprlib.repr(values)}.")
        known = [item.name for item in fields(cls)]
        renamed = {spec_of(item).key: item.name for item in fields(cls) if item.metadata}
        for key in values:
            if key not in known:
                nearest = renamed.get(key) or nearest_key(str(key), [*known, *leaves(cls)])
                raise unknown_key(f"{cls.prefix}{key}", cls.prefix + nearest)
        return cls(**values)


def spec_of(item: Field[Any]) -> Spec:
    spec: Spec = item.metadata["spec"]
    return spec


def leaves(cls: type[Settings]) -> dict[str, Field[Any]]:
    """Every single setting below `cls`, by its dotted name."""

    def walk(section: Any, prefix: str) -> Iterator[tuple[str, Field[Any]]]:
        for item in fields(section):
            if item.metadata:
                yield prefix + item.name, item
            else:
                yield from walk(item.type, f"{prefix}{item.name}.")

    return dict(walk(cls, ""))


def nearest_key(key: str, known: Collection[str]) -> str:
    same_ending = [name for name in known if name.endswith(f".{key}")]
    return (same_ending or difflib.get_close_matches(key, known, n=1, cutoff=0))[0]


def unknown_key(key: str, nearest: str) -> ConfigError:
    return ConfigError(f"Unknown key {key!r}. The nearest valid one is {nearest!r}.")


def checked(item: Field[Any], value: Any, prefix: str = "") -> Any:
    """Return `value` in the field's own type, or refuse it by name."""
    kind: Any = item.type
    if not item.metadata:
        return value if isinstance(value, kind) else kind.build(value)
    spec = spec_of(item)
    try:
        return _convert(kind, value, spec)
    except ValueError:
        name = f"{spec.key} ({item.name})" if spec.key else prefix + item.name
        raise ConfigError(f"{name} must be {accepts(item)}; got {reprlib.repr(value)}.") from None


def accepts(item: Field[Any]) -> str:
    return _describe(item.type, spec_of(item))


def _convert(kind: Any, value: Any, spec: Spec) -> Any:
    if isinstance(kind, UnionType):
        return None if value is None else _convert(_without_none(kind), value, spec)
    if get_origin(kind) is list:
        if not isinstance(value, list | tuple) or not value:
            raise ValueError
        return [_convert(get_args(kind)[0], entry, spec) for entry in value]
    if get_origin(kind) is dict:
        try:
            return json.loads(json.dumps({**value}, allow_nan=False))  # it is saved as JSON
        except TypeError:
            raise ValueError from None
    if spec.path and value and isinstance(value, str | os.PathLike):
        value = str(full_path(value))
    if kind in (int, float):
        value = _convert_number(kind, value, spec)
    if not isinstance(value, kind) or value == "" or (spec.choices and value not in spec.choices):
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
        return f"{_describe(_without_none(kind), spec)}, or null"
    if get_origin(kind) is list:
        return f"a list of one or more items, each {_describe(get_args(kind)[0], spec)}"
    if get_origin(kind) is dict:
        return "a mapping of plain values"
    if spec.choices:
        return "one of " + ", ".join(map(str, spec.choices))
    if spec.within:
        low, high = (f"{bound:,}" if kind is int else f"{bound:g}" for bound in spec.within)
        return f"{'a whole number' if kind is int else 'a number'} from {low} to {high}"
    return "true or false" if kind is bool else "a path" if spec.path else "text"


def _without_none(kind: UnionType) -> Any:
    return next(member for member in get_args(kind) if member is not NoneType)
