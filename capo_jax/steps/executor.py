"""Runs the steps that are ready, in groups that each take one program. Any number of workers can share a graph."""

import collections
import concurrent.futures
import dataclasses
import functools
import pathlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax

from capo_jax import progress, storage
from capo_jax.console import log
from capo_jax.errors import CapoError, Preempted, RunError
from capo_jax.steps.leases import Lease, LeaseLost
from capo_jax.steps.step import Step, title_of
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.training.execution import Execution

Graph = Mapping[Step, Execution]  # Each step after those that it needs, with how its first cell wants it run.

_MAPPINGS = pathlib.Path("/proc/self/maps")
_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530 by default.


def ready(graph: Graph, done: Collection[str]) -> Iterator[tuple[list[Step], Execution]]:
    """The steps that can run now, in sets that could share a program, in the order of the graph."""
    alike = collections.defaultdict(list)
    for step, execution in graph.items():
        if step.name not in done and all(earlier.name in done for earlier in step.needs):
            alike[type(step), step.group, execution].append(step)
    return ((steps, key[-1]) for key, steps in alike.items())


def groups(graph: Graph, store: Store, done: set[str]) -> Iterator[list[Step]]:
    """Those that a lone worker would run. Their names join `done`."""
    while first := next(ready(graph, done), None):
        steps, execution = first
        yield (group := steps[: steps[0].group_size(Context(store, execution))])
        done |= {step.name for step in group}


def reaches_all_hosts(error: Exception) -> bool:
    """After any other error the processes are out of step."""
    return jax.process_count() == 1 or isinstance(error, CapoError)


def _make_room_to_compile() -> None:
    """JAX keeps every program. On a CPU one holds up to hundreds of memory mappings, and XLA aborts without any."""
    if jax.default_backend() == "cpu" and _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()


@dataclasses.dataclass
class Executor:
    """`listener` hears of each training curve as it grows."""

    store: Store
    listener: Callable[[Step, list[Record]], None] = lambda *_: None
    done: set[str] = dataclasses.field(default_factory=set)
    failed: dict[str, Exception] = dataclasses.field(default_factory=dict)
    _halved: dict[str, int] = dataclasses.field(default_factory=dict)  # The size of group that a step may try next.
    _aside: "_Aside | None" = None
    _has_run: bool = False

    def look(self, steps: Iterable[Step]) -> None:
        """Learns which of them are done."""
        unknown = [step for step in steps if step.name not in self.done]
        self.done.update(hosts.on_leader(lambda: [step.name for step in unknown if self.store.is_done(step)]))

    def advance(self, graph: Graph, has_more: bool = False) -> bool:
        """Runs one group. Returns False if nothing has changed, since others have all that is ready.

        While the device has work, or the caller `has_more` for it, the host's steps run in a thread.
        """
        hosts.stop_if_asked()
        if self._aside and self._aside.ended.done() and self.collect():
            return True
        _make_room_to_compile()
        waiting = [
            (own, execution)
            for steps, execution in ready(graph, self.done)
            if (own := [step for step in steps if step.name not in self.failed])
        ]
        of_host = {step: execution for steps, execution in waiting for step in steps if step.is_on_host}
        of_device = [own for own in waiting if not own[0][0].is_on_host]
        if of_host and (of_device or has_more) and self._has_run and not self._aside and jax.process_count() == 1:
            self._aside = _Aside(Executor(self.store, done=set(self.done)), of_host)
        if any(self.run_group(*own) for own in (of_device if self._aside else waiting)):
            return True
        while self._aside and not has_more and not concurrent.futures.wait([self._aside.ended], timeout=0.1).done:
            hosts.stop_if_asked()
        return not has_more and self.collect()

    def collect(self) -> bool:
        """Ends the thread after the step that it is on. Returns whether it has changed anything."""
        aside, self._aside, known = self._aside, None, len(self.done) + len(self.failed)
        if aside:
            aside.is_wanted.clear()
            aside.ended.result()
            self.done, self.failed = self.done | aside.executor.done, self.failed | aside.executor.failed
        return len(self.done) + len(self.failed) > known

    def run_group(self, steps: Sequence[Step], execution: Execution) -> bool:
        """As many of `steps` as fit. Returns False if other workers have them all."""
        known, context = len(self.done), Context(self.store, execution)
        if attempts := self._claim(steps, self._halved.get(steps[0].name) or steps[0].group_size(context)):
            try:
                with progress.showing(progress.Task(title_of([attempt.step for attempt in attempts]))):
                    self._run(attempts, context)
            finally:
                for lease in filter(None, (attempt.lease for attempt in attempts)):
                    lease.release()
            self._has_run = True
        return bool(attempts) or len(self.done) > known

    def _claim(self, steps: Sequence[Step], size: int) -> list[Attempt]:
        """Up to `size` of them, which no other worker has or has finished."""
        leases: dict[str, Lease] = {}

        def take() -> dict[str, int]:
            """The number of each lease, or 0 for a step that is done."""
            found = {}
            for step in (step for step in steps if len(leases) < size):
                lease = None if self.store.is_done(step) else Lease.take(self.store.folder(step))
                if self.store.is_done(step):
                    found[step.name] = 0
                    if lease:
                        lease.release()
                elif lease:
                    leases[step.name], found[step.name] = lease, lease.number
                    self.store.reopen(step, lease.number)
            return found

        try:
            numbers = hosts.on_leader(take)
        except BaseException:
            for lease in leases.values():
                lease.release()
            raise
        self.done.update(name for name, number in numbers.items() if not number)
        return [
            Attempt(
                step, self.store.folder(step), number, leases.get(step.name), functools.partial(self.listener, step)
            )
            for step in steps
            if (number := numbers.get(step.name))
        ]

    def _run(self, attempts: Sequence[Attempt], context: Context) -> None:
        steps, start = [attempt.step for attempt in attempts], time.monotonic()
        try:
            outcomes = list(type(steps[0]).run(attempts, context))
            seconds = round((time.monotonic() - start) / len(steps), 2)
            for attempt, outcome in zip(attempts, outcomes, strict=True):
                if isinstance(outcome, CapoError):
                    self.failed[attempt.step.name] = outcome
                else:
                    attempt.finish({**outcome, "seconds": seconds})
                    self.done.add(attempt.step.name)
        except Preempted:
            raise
        except Exception as error:
            is_alone = jax.process_count() == 1
            if isinstance(error, LeaseLost) or (is_alone and any(a.lease and a.lease.lost for a in attempts)):
                log.warning("Another worker took over %s while this one was silent.", title_of(steps))
            elif reaches_all_hosts(error):
                self._blame([step for step in steps if step.name not in self.done], error)
            else:
                raise

    def _blame(self, steps: Sequence[Step], error: Exception) -> None:
        """The group is halved until one step is at fault, or the device has room. A failed write is everyone's."""
        if len(steps) > 1 and not (isinstance(error, RunError) or storage.is_full_disk(error)):
            self._halved |= dict.fromkeys((step.name for step in steps), len(steps) // 2)
        else:
            self.failed |= dict.fromkeys((step.name for step in steps), error)
            self._halved.clear()


class _Aside:
    """Steps that a thread runs in turn, through an executor of its own."""

    def __init__(self, executor: Executor, steps: Graph) -> None:
        self.executor, self.is_wanted = executor, threading.Event()
        self.is_wanted.set()
        pool = concurrent.futures.ThreadPoolExecutor(1, initializer=progress.without_bars)
        self.ended = pool.submit(self._run, steps)
        pool.shutdown(wait=False)

    def _run(self, steps: Graph) -> None:
        for step in (step for step in steps if self.is_wanted.is_set()):
            self.executor.run_group([step], steps[step])
