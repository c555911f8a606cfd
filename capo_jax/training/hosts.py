"""Several processes that run one experiment. All compute alike, and only the first writes."""

import contextlib
import itertools
import json
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from capo_jax import errors
from capo_jax.console import log
from capo_jax.errors import CapoError, Preempted, RunError
from capo_jax.training import watchdog

T = TypeVar("T")

_terminated = threading.Event()
_sync_points = itertools.count()
_STOPPED = "Stopped on SIGTERM. Run the same command to continue."


def connect() -> None:
    """Joins the other processes, if a launcher said that there are any. Call it before any JAX work.

    JAX's own detection asks a cloud metadata server, so it runs only on CAPO_COORDINATOR=auto.
    """
    if (coordinator := os.environ.get("CAPO_COORDINATOR")) and not jax.distributed.is_initialized():
        _join(coordinator)
    if os.environ.get("CAPO_NEEDS_ACCELERATOR") and jax.default_backend() == "cpu":
        raise CapoError(
            f"This job was given accelerators, but JAX on {socket.gethostname()} found only the CPU. "
            "Install the `cuda` or `tpu` extra, unset JAX_PLATFORMS, and check the driver with `capo doctor`."
        )


def _join(coordinator: str) -> None:
    limit = _number("CAPO_STALL_SECONDS", "1800")
    options: dict[str, Any] = {"heartbeat_timeout_seconds": _number("CAPO_HEARTBEAT_SECONDS", "100")}
    if coordinator != "auto":
        options |= {
            "coordinator_address": coordinator,
            "num_processes": _number("CAPO_PROCESS_COUNT"),
            "process_id": _number("CAPO_PROCESS_INDEX"),
            "cluster_detection_method": "deactivate",
        }
        if coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = coordinator
    jax.distributed.initialize(**options)
    if limit:
        watchdog.start(limit)
    if not is_leader():
        log.setLevel(logging.ERROR)


def _number(variable: str, default: str = "") -> int:
    value = os.environ.get(variable, default)
    if not value.isdecimal():
        raise CapoError(f"CAPO_COORDINATOR is set, so {variable} must be a whole number, not {value!r}.")
    return int(value)


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader(action: Callable[[], T]) -> T:
    """Runs `action` in the first process. All wait for it, and get its JSON result or its CapoError."""
    if jax.process_count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome = {"value": action()}
        except CapoError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
    return _broadcast(outcome, 0)


def everywhere(action: Callable[[], T]) -> T:
    """Runs `action`, which waits for no other process, in each. If one fails, as in a download, all raise."""
    if jax.process_count() == 1:
        return action()
    results, outcome = [], {}
    try:
        with watchdog.unlimited():
            results.append(action())
    except Exception as error:
        kind, cause = (type(error), str(error)) if isinstance(error, CapoError) else (RunError, repr(error))
        outcome = {"error": kind.__name__, "message": f"On process {jax.process_index()}: {cause}"}
    failed = multihost_utils.process_allgather(np.int32(bool(outcome)))
    return _broadcast(outcome, int(failed.argmax())) if failed.any() else results[0]


class Alarm:
    """Rings in all processes at the same step, every so many seconds of the first one's clock.

    They talk only at a step that they have agreed on: where it is expected to ring, or at twice the steps so far.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next_look = seconds, 1
        self._start = self._rung = time.monotonic()

    def rings(self, steps_taken: int) -> bool:
        if steps_taken < self._next_look:
            return False
        is_due, self._next_look = on_leader(lambda: self._look(steps_taken))
        return is_due

    def _look(self, steps_taken: int) -> tuple[bool, int]:
        now = time.monotonic()
        if is_due := now - self._rung >= self._seconds:
            self._rung = now
        share_left = (self._rung + self._seconds - now) / max(now - self._start, 1e-9)
        return is_due, steps_taken + math.ceil(steps_taken * min(share_left, 1))


def _broadcast(outcome: dict[str, Any], source: int) -> Any:
    content, is_source = np.frombuffer(json.dumps(outcome).encode(), np.uint8), jax.process_index() == source
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(content)), is_source))
    padded = np.resize(content, max(1024, 1 << size.bit_length()))  # Few sizes, so few compiles.
    outcome = json.loads(multihost_utils.broadcast_one_to_all(padded, is_source).astype(np.uint8)[:size].tobytes())
    watchdog.note_progress()
    if "error" in outcome:
        raise getattr(errors, outcome["error"])(outcome["message"])
    return outcome["value"]


@contextlib.contextmanager
def deferring_sigterm() -> Iterator[None]:
    """Turns SIGTERM into a request that `should_stop` reports. With several processes, JAX does that."""
    if jax.process_count() > 1 or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, _defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Stop(BaseException):
    """Passes the handlers of the libraries that it interrupts."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For long work with nothing to save, which a SIGTERM that was being deferred ends at once."""

    def stop(*_: Any) -> None:
        raise _Stop

    if signal.getsignal(signal.SIGTERM) is not _defer or threading.current_thread() is not threading.main_thread():
        with watchdog.unlimited():
            yield
        return
    try:
        signal.signal(signal.SIGTERM, stop)
        stop_if_asked()
        yield
    except _Stop:
        raise Preempted(_STOPPED) from None
    finally:
        signal.signal(signal.SIGTERM, _defer)


def _defer(*_: Any) -> None:
    _terminated.set()


def should_stop() -> bool:
    """Whether any process got SIGTERM. All must ask at the same points, and get the same answer."""
    if jax.process_count() > 1:
        watchdog.note_progress()
        return multihost_utils.reached_preemption_sync_point(next(_sync_points))
    stop = _terminated.is_set()
    if stop:
        _terminated.clear()
    return stop


def stop_if_asked() -> None:
    if should_stop():
        raise Preempted(_STOPPED)
