"""Runs the steps that are ready, in groups that each take one program. Any number of workers can share a graph."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import jax

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import CapoError, Preempted, RunError
from capo_jax.steps.leases import Lease, LeaseLost
from capo_jax.steps.step import Step, title_of
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.training.execution import Execution

Graph = Mapping[Step, Execution]  # Each step after those that it needs, with how its first cell wants it run.


def ready(graph: Graph, done: Collection[str]) -> Iterator[tuple[list[Step], Execution]]:
    """The steps that can run now, in sets that could share a program, in the order of the graph."""
    alike = collections.defaultdict(list)
    for step, execution in graph.items():
        if step.name not in done and all(earlier.name in done for earlier in step.needs):
            alike[type(step), step.group, execution].append(step)
    return ((steps, key[-1]) for key, steps in alike.items())


def groups(graph: Graph, store: Store) -> Iterator[list[Step]]:
    """Those that a lone worker would run in an empty folder."""
    done: set[str] = set()
    while first := next(ready(graph, done), None):
        steps, execution = first
        yield (group := steps[: steps[0].group_size(Context(store, execution))])
        done |= {step.name for step in group}


def reaches_all_hosts(error: Exception) -> bool:
    """After any other error the processes are out of step."""
    return jax.process_count() == 1 or isinstance(error, CapoError)


@dataclasses.dataclass
class Executor:
    """`listener` hears of each training curve as it grows."""

    store: Store
    listener: Callable[[Step, list[Record]], None] = lambda *_: None
    done: set[str] = dataclasses.field(default_factory=set)
    failed: dict[str, Exception] = dataclasses.field(default_factory=dict)
    _halved: dict[str, int] = dataclasses.field(default_factory=dict)  # The size of group that a step may try next.

    def look(self, steps: Iterable[Step]) -> None:
        """Learns which of them are done."""
        unknown = [step for step in steps if step.name not in self.done]
        self.done.update(hosts.on_leader(lambda: [step.name for step in unknown if self.store.is_done(step)]))

    def advance(self, graph: Graph) -> bool:
        """Runs one group. Returns False if nothing has changed, since other workers have all that is ready."""
        known = len(self.done)
        for steps, execution in ready(graph, self.done):
            steps, context = [step for step in steps if step.name not in self.failed], Context(self.store, execution)
            size = steps and (self._halved.get(steps[0].name) or steps[0].group_size(context))
            if attempts := size and self._claim(steps, size):
                try:
                    self._run(attempts, context)
                finally:
                    for lease in filter(None, (attempt.lease for attempt in attempts)):
                        lease.release()
            if attempts or len(self.done) > known:
                return True
        return False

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
        hosts.stop_if_asked()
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
