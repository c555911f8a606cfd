"""Turns a step's fields into JSON, and notes the code and the earlier steps that it meets on the way.

The package's functions and classes stand by name, and `code.py` hashes them. A user's are described as Python has
loaded them, with all that they name, since a notebook has no file.
"""

import dataclasses
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from capo_jax import storage
from capo_jax.steps import code

_LONGEST_SHOWN = 12  # A longer list stands as its hash.
_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "sklearn", "pandas"}
_NOT_BEHAVIOUR = {"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "__annotations__"}


@functools.singledispatch
def stand_in(value: Any) -> Any:
    """What to describe in the place of a value whose fields only say where its content is."""
    return value


@dataclasses.dataclass
class Describer:
    roots: set[code.Root] = dataclasses.field(default_factory=set)
    steps: dict[str, Any] = dataclasses.field(default_factory=dict)
    _seen: set[int] = dataclasses.field(default_factory=set)

    def fields(self, record: Any) -> dict[str, Any]:
        own = {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.compare}
        return {"type": self(type(record))} | {name: self(value) for name, value in own.items()}

    def __call__(self, value: Any) -> Any:
        value = stand_in(value)
        if isinstance(value, str | int | float | None):
            return value
        if hasattr(type(value), "describe_to"):
            return value.describe_to(self)
        if isinstance(value, Mapping):
            return self._short({str(self(key)): self(each) for key, each in value.items()})
        if isinstance(value, set | frozenset):
            return self._short(sorted(map(self, value), key=repr))
        if isinstance(value, list | tuple):
            if type(value) not in (list, tuple):
                self(type(value))
            return self._short(list(map(self, value)))
        if isinstance(value, type) or inspect.isfunction(value):
            return self._code(value)
        if dataclasses.is_dataclass(value):
            return self.fields(value)
        if hasattr(value, "__array__"):
            return self(np.asarray(value).tolist())
        if isinstance(value, bytes | re.Pattern | complex):
            return repr(value)
        return self._other(value)

    def _short(self, described: Any) -> Any:
        return described if len(described) <= _LONGEST_SHOWN else storage.digest(described)

    def _code(self, value: Any) -> Any:
        module, name = value.__module__ or "", value.__qualname__
        if code.defines(module, name.partition(".")[0]) and "<" not in name:
            self.roots |= {(module, name.partition(".")[0]), ("", value.__name__)}
            return name
        if id(value) in self._seen or (_is_library(module) and "<locals>" not in name):
            return name
        self._seen.add(id(value))
        if isinstance(value, type):
            members = {key: each for key, each in vars(value).items() if key not in _NOT_BEHAVIOUR}
            return storage.digest(self([value.__bases__, members]))
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_library(module):  # As `optax.adam` returns, whose settings are in its closure.
            return [name, self(closure)]
        instructions = [each for own in _nested(value.__code__) for each in dis.get_instructions(own)]
        names = sorted({name for own in _nested(value.__code__) for name in own.co_names})
        self.roots |= {("", name) for name in names}
        named = [*(value.__globals__[name] for name in names if name in value.__globals__), *closure]
        named += _imported(instructions, value.__globals__)
        body = [[each.opname, None if inspect.iscode(each.argval) else each.argval] for each in instructions]
        defaults = value.__defaults__, value.__kwdefaults__
        return storage.digest(self([body, defaults, [self._within(each, names, ()) for each in named]]))

    def _within(self, value: Any, names: list[str], outer: tuple) -> Any:
        """Of a module that is no library, the members that a function may take of it."""
        if not inspect.ismodule(value) or value in outer or _is_library(value.__name__):
            return value
        return {name: self._within(vars(value)[name], names, (*outer, value)) for name in names if name in vars(value)}

    def _other(self, value: Any) -> Any:
        if inspect.ismodule(value):
            return value.__name__
        if isinstance(value, functools.partial):
            return self([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self([value.__func__, value.__self__])
        wrapped = (getattr(value, name, None) for name in ("__wrapped__", "fget", "func"))
        if inner := next(filter(callable, wrapped), None):  # As by `jax.jit` or `property`.
            return self(inner)
        if id(value) in self._seen or _is_library(type(value).__module__):
            return str(getattr(value, "__name__", type(value).__name__))
        self._seen.add(id(value))
        return self([type(value), getattr(value, "__dict__", {})])


def _is_library(module: str) -> bool:
    top, path = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
    return top in _LIBRARIES or (top not in ("capo_jax", "__main__") and "-packages" in path)


def _nested(own: types.CodeType) -> Iterator[types.CodeType]:
    yield own
    yield from (inner for part in own.co_consts if inspect.iscode(part) for inner in _nested(part))


def _imported(instructions: list[dis.Instruction], scope: dict[str, Any]) -> Iterator[Any]:
    """The modules that a function imports in its body. One that is missing fails when the function runs."""
    real = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    for level, members, instruction in zip(real, real[1:], real[2:], strict=False):
        if instruction.opname == "IMPORT_NAME":
            try:
                yield __import__(instruction.argval, scope, None, members.argval, level.argval)
            except ImportError:
                continue
