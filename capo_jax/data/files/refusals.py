"""A refusal that ends in a command to paste. A guess about a file belongs there, and never in the result."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from typing import Any

from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError


class Unclear(CapoError):
    """`keys` are the fields of `ReadOptions` that would probably read the file."""

    def __init__(self, cause: str, **keys: Any) -> None:
        super().__init__(cause)
        self.keys = keys


@contextlib.contextmanager
def with_command(source: str, options: ReadOptions) -> Iterator[None]:
    """With no `source`, only the flags are shown, for the command that the user is running."""
    try:
        yield
    except Unclear as error:
        if not error.keys:
            raise
        given = {key: value for key, value in vars(options).items() if source and value != getattr(ReadOptions, key)}
        flags = [f"--config.data.{key}={shlex.quote(_typed(value))}" for key, value in (given | error.keys).items()]
        command = ["capo data check", shlex.quote(re.sub("^-", "./-", source))] if source else []
        raise CapoError(
            f"{error}\nThis is a guess. If it reads the file rightly, give your own command the same keys:\n"
            f"  {' '.join(command + flags)}"
        ) from error


def _typed(value: Any) -> str:
    if not isinstance(value, tuple):
        return repr(value) if str(value).startswith(("'", '"')) else str(value)
    return repr(list(value)) if re.search(r"[,\[(]", "".join(value)) else ",".join(value)
