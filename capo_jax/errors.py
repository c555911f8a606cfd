"""Errors that reach the user as one message, with no traceback."""

import difflib
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


class CapoError(Exception):
    """A mistake that the user can mend. The message names the place and the cause."""

    exit_status = 2


class Damaged(CapoError):
    """A stored file is missing, or is not as it was written. The message says the way out."""


class RunError(CapoError):
    """The request was sound but the run failed: a non-finite loss, a full disk, a failed cell."""

    exit_status = 1


class Diverged(RunError):
    """One model's training went wrong, as it does at too high a learning rate. Its neighbours are not at fault."""


class Hopeless(Diverged):
    """A candidate of a search was stopped, since it was far behind the best."""


class Preempted(CapoError):
    """The run was asked to stop and has saved its work. Starting it again continues it."""

    exit_status = 75  # EX_TEMPFAIL


def unknown(what: str, name: object, known: Collection[str]) -> CapoError:
    """The error for a name that is not among `known`, with the likeliest correction."""
    close = difflib.get_close_matches(str(name), list(known), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    choices = f" Choose from: {', '.join(known)}." if len(known) <= 30 else ""
    return CapoError(f"Unknown {what} {name!r}.{hint}{choices}")


def look_up(table: Mapping[str, T], name: str, what: str) -> T:
    if name not in table:
        raise unknown(what, name, table)
    return table[name]
