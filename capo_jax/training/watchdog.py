"""Ends a job of several processes in which none makes progress.

JAX's heartbeat finds a dead process. One that is alive but stuck leaves the others in a collective for ever.
"""

import atexit
import contextlib
import faulthandler
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from capo_jax.errors import RunError

_KEY = "capo/progress"
_COMPILE_EVENTS = "/jax/core/compile/"
_LONGEST_PAUSE = 10.0

_progressed = threading.Event()
_unfinished: list[None] = []  # An entry for each piece of long work that is under way.


def note_progress() -> None:
    _progressed.set()


@contextlib.contextmanager
def unlimited() -> Iterator[None]:
    """For work that may take any time, such as a download. All processes wait for it, as they do for a compile."""
    _unfinished.append(None)
    try:
        yield
    finally:
        _unfinished.pop()
        note_progress()


def start(limit: float) -> None:
    """Call it once the processes are connected."""
    from jax._src.distributed import global_state  # JAX has no public name for its coordinator's store.

    jax.monitoring.register_scalar_listener(_compile_starts)
    jax.monitoring.register_event_duration_secs_listener(_compile_ends)
    is_over = threading.Event()
    thread = threading.Thread(target=_watch, args=(global_state.client, limit, is_over), daemon=True)
    thread.start()
    atexit.register(thread.join, _LONGEST_PAUSE)  # These run in reverse, and before JAX disconnects.
    atexit.register(is_over.set)


def _compile_starts(event: str, *_: Any, **__: Any) -> None:
    if event.startswith(_COMPILE_EVENTS):
        _unfinished.append(None)


def _compile_ends(event: str, *_: Any, **__: Any) -> None:
    if event.startswith(_COMPILE_EVENTS):
        _unfinished.pop()
        note_progress()


def _watch(store: Any, limit: float, is_over: threading.Event) -> None:
    """Each process that is getting on changes a value that all read. That takes no collective, and no device."""
    pause, seen, changed = min(limit / 10, _LONGEST_PAUSE), "", time.monotonic()
    while not is_over.wait(pause):
        if _unfinished or _progressed.is_set() or not seen:
            _progressed.clear()
            store.key_value_set(_KEY, uuid.uuid4().hex, allow_overwrite=True)
        if (latest := store.key_value_try_get(_KEY)) != seen:
            seen, changed = latest, time.monotonic()
        elif time.monotonic() - changed > limit:
            _give_up(limit, 3 * pause)


def _give_up(limit: float, pause: float) -> None:
    print(f"Process {jax.process_index()} is here:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback()
    print(
        f"capo: No process has made progress for {limit:g} seconds, so one is stuck. Run the same command to continue "
        "from the last checkpoint. If one step can take that long, raise CAPO_STALL_SECONDS.",
        file=sys.stderr,
        flush=True,
    )
    time.sleep(pause)  # So that the others say where they are too, before JAX aborts them.
    os._exit(RunError.exit_status)  # The main thread cannot be interrupted inside a collective.
