"""The Grain pipeline. An adapter's batch is a function of its seed and its step, and of nothing else.

Grain is imported on use, so that the step can be timed on a machine without it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from capo_jax.data import packing
from capo_jax.data.packing import AnyRows


@dataclasses.dataclass(frozen=True)
class RowStream:
    """One adapter's packed rows, shuffled anew in each epoch and cut into steps."""

    rows: Sequence[AnyRows]
    seed: int
    epochs: float
    rows_per_step: int

    @property
    def length(self) -> int:
        return math.ceil(len(self.rows) * self.epochs)

    @property
    def steps(self) -> int:
        return math.ceil(self.length / self.rows_per_step)

    @functools.cached_property
    def _shuffled(self) -> Sequence[AnyRows]:
        import grain

        return grain.MapDataset.source(self.rows).shuffle(self.seed).repeat()

    def row(self, step: int, index: int) -> AnyRows | None:
        """Row `index` of a step, or None past the end of training."""
        position = step * self.rows_per_step + index
        return self._shuffled[position] if position < self.length else None

    def visited(self) -> Iterator[AnyRows]:
        """Each row as often as it is trained on, in no order. Only an epoch that is cut short needs the shuffle."""
        whole = self.length // len(self.rows) * len(self.rows)
        yield from itertools.islice(itertools.cycle(self.rows), whole)
        yield from (self._shuffled[position] for position in range(whole, self.length))

    def step_rows(self, step: int) -> list[AnyRows]:
        return [row for index in range(self.rows_per_step) if (row := self.row(step, index)) is not None]


def batches(streams: Sequence[RowStream], starts: Sequence[int], slots: Sequence[int]) -> Iterable[AnyRows]:
    """Prefetched batches for adapters that train together, each from its own start step.

    The global batch is the first adapter's rows, then the second's, and so on, then empty rows. A
    process builds only `slots`, the part that its devices hold.
    """
    import grain

    empty = streams[0].rows[0].blank()

    def row(offset: int, slot: int) -> AnyRows:
        adapter, index = divmod(slot, streams[0].rows_per_step)
        found = streams[adapter].row(starts[adapter] + offset, index) if adapter < len(streams) else None
        return empty if found is None else found

    def batch(offset: int) -> AnyRows:
        return packing.stack(row(offset, slot) for slot in slots)

    remaining = max(stream.steps - start for stream, start in zip(streams, starts, strict=True))
    # Most of the time goes to Grain's shuffle, which releases the interpreter's lock.
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
    return grain.MapDataset.range(remaining).map(batch).to_iter_dataset(options)
