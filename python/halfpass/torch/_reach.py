"""Finds the Python values that the user's code may read, from the names and strings in that code."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

# A longer list is data, and no setting.
_MOST_ITEMS = 64
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")


class Holder(Protocol):
    """A dict, or something that is read and written like one."""

    def get(self, key: Any, /) -> Any: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...


class Place(NamedTuple):
    """Where a value is kept. `name` is for people."""

    name: str
    holder: Holder
    key: Any


class _Attributes:
    """Those of a class, a cell or an object with slots."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, key: str) -> Any:
        try:
            return vars(self._owner).get(key) if isinstance(self._owner, type) else getattr(self._owner, key)
        except (AttributeError, ValueError):
            return None

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._owner, key, value)


class Items:
    """Those of a list or a tuple."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def get(self, key: int) -> Any:
        return self._items[key] if key < len(self._items) else None

    def __setitem__(self, key: int, value: Any) -> None:
        self._items[key] = value


def places_in(name: str, value: Any, words: set[str]) -> Iterator[Place]:
    """Those one step from `value`. A function that is the user's adds its `words`."""
    prefix = name and f"{name}."
    if isinstance(value, types.FunctionType):
        yield from _places_of_function(name, value, words)
    elif isinstance(value, list | tuple):
        yield from (Place(f"{prefix}{at}", Items(value), at) for at in range(len(value) * is_short(value)))
    elif isinstance(value, dict):
        named = [key for key in sorted(words) if key in value]
        yield from (Place(f"{prefix}{key}", value, key) for key in named or [*value] * is_short(value))
    elif isinstance(value, functools.partial):
        yield from _attributes(prefix, value, "func args keywords")
    elif isinstance(value, types.MethodType):
        yield from _attributes(prefix, value, "__func__ __self__")
    elif isinstance(value, staticmethod | classmethod | property):
        yield from _attributes(prefix, value, "__func__ fget")
    elif not isinstance(value, type | types.ModuleType) or _is_the_users(value):
        yield from _places_of_object(prefix, value, words)


def is_short(items: Any) -> bool:
    return len(items) <= _MOST_ITEMS


def _attributes(prefix: str, owner: Any, keys: str) -> Iterator[Place]:
    return (Place(prefix + key.strip("_"), _Attributes(owner), key) for key in keys.split())


def _places_of_object(prefix: str, value: Any, words: set[str]) -> Iterator[Place]:
    own = None if isinstance(value, type) else getattr(value, "__dict__", None)
    if isinstance(own, dict):
        yield from (Place(prefix + key, own, key) for key in sorted(words & own.keys()))
    for kind in filter(_is_the_users, (value if isinstance(value, type) else type(value)).__mro__):
        for key in sorted({"__call__", "forward", *words} & vars(kind).keys()):
            is_slot = isinstance(vars(kind)[key], types.MemberDescriptorType)
            name = prefix + key if is_slot else f"@{kind.__name__}.{key}"
            yield Place(name, _Attributes(value if is_slot else kind), key)


def _places_of_function(name: str, function: types.FunctionType, words: set[str]) -> Iterator[Place]:
    code = function.__code__
    is_the_users = _is_own_file(code.co_filename)
    for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
        place = Place(f"@{variable}", _Attributes(cell), "cell_contents")
        # Of a library's decorator, only what it wraps matters.
        if is_the_users or callable(place.holder.get(place.key)):
            yield place
    if is_the_users:
        own_words, own_globals = _words_of(code)
        words |= own_words
        yield from (Place(f"@{key}", function.__globals__, key) for key in own_globals)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield Place(f"{name}.defaults", {0: tuple(defaults)}, 0)


@functools.lru_cache(maxsize=4096)
def _words_of(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """The attributes and strings that it reads, and its globals."""
    steps = [it for it in dis.get_instructions(code) if isinstance(it.argval, str)]
    words = {it.argval for it in steps if it.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")}
    names = {it.argval for it in steps if it.opname == "LOAD_GLOBAL"}
    for inner in [_words_of(it) for it in code.co_consts if isinstance(it, types.CodeType)]:
        words, names = words | inner[0], names | set(inner[1])
    return frozenset(words), tuple(sorted(names))


def _is_the_users(owner: type | types.ModuleType) -> bool:
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    is_built_in = getattr(module, "__name__", "") in sys.builtin_module_names
    return not is_built_in and _is_own_file(getattr(module, "__file__", None) or "")


def _is_own_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and "site-packages" not in path and "dist-packages" not in path
