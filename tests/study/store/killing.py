"""Runs a command in a process that gets SIGKILL. It is forked from one that has done the slow imports."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading

from capo_jax.report import page
from tests.study.store.lab import capo

_SLOW_IMPORTS = (
    "capo_jax.sweeps.sweeps",
    "capo_jax.report.table",
    "grain",
    "transformers.models.auto.tokenization_auto",
)
_CHANGES = ("os.rename", "os.link", "os.remove", "os.rmdir")


def _run(arguments, folder, changes, delay):
    def count(event, details):
        if event not in _CHANGES or folder not in (path := str(details[0])) or "lease-" in path or "progress" in path:
            return
        is_tidying = event == "os.remove" and os.path.basename(path).startswith(".")  # A draft that was just renamed.
        if not is_tidying and next(made) == changes:
            kill = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            kill.start() if delay else kill.run()

    made = itertools.count()
    page.write_report = lambda results, *_: (results.workdir.root, [], [])
    sys.addaudithook(count)
    capo(*arguments)


def was_killed(arguments, folder, changes, delay=0.0):
    """It dies `delay` seconds after it has made so many `changes` under `folder`, leases aside, or it ends first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
    process = context.Process(target=_run, args=(list(map(str, arguments)), str(folder), changes, delay))
    process.start()
    try:
        process.join(timeout=900)
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode != 0
    finally:
        process.kill()
