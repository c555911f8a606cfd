"""Lays prompts and their responses out in rows of fixed length.

A row is a prefix tree of its sequences (prompt + response), written in depth-first order. What
sequences share stands once: the instruction, an item's prompt, a label that two annotators gave. A
token's descendants follow it directly, so the whole attention mask is one number a token: query q
sees key k when k <= q < reach[k]. This extends prefix sharing (arXiv 2410.20305) from pairs to trees.

Shapes: L token slots, R response slots, C contrasts.
"""

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from capo_jax.errors import CapoError

Ids = tuple[int, ...]
AnyRows = Any  # `Rows`, or another named tuple of arrays that has `is_target` and `blank()`.


@dataclasses.dataclass(frozen=True)
class ResponseGroup:
    """One prompt and its responses, which always share a row.

    Attributes:
        contrasts: One entry a target: the indices of the responses that it is preferred to. The
            targets are the first `len(contrasts)` responses.
        reference: Each response's log-probability under the reference policy, if there is one, or those of its tokens.
        given: For each response, how many of its first tokens are context, and not part of its score.
        swapped: Where its labels' lines start among the responses, to be followed by its twin's. 0 if it has none.
    """

    prompt: Ids
    responses: tuple[Ids, ...]
    contrasts: tuple[tuple[int, ...], ...] = ()
    reference: tuple[Any, ...] = ()
    given: tuple[int, ...] = ()
    swapped: int = 0

    @functools.cached_property
    def size(self) -> int:
        """Token slots that it takes in a row of its own."""
        ordered = sorted(self.responses)
        shared = sum(_common_length(*pair) for pair in itertools.pairwise(ordered))
        return len(self.prompt) + sum(map(len, ordered)) - shared

    def fits(self, row_length: int) -> bool:
        return self.size <= row_length and len(self.responses) <= response_slots(row_length)

    def targets_only(self) -> "ResponseGroup":
        return ResponseGroup(self.prompt, self.responses[: len(self.contrasts)], ((),) * len(self.contrasts))

    def with_twin(self, twin: Ids, labels: Sequence[Ids]) -> "ResponseGroup":
        """Also scores each of `labels`, after its own prompt and after the prompt `twin`."""
        shared = _common_length(self.prompt, twin)
        parts = [(self.prompt[shared:], ids) for ids in (*self.responses, *labels)]
        parts += [(twin[shared:], ids) for ids in labels]
        responses, given = tuple(rest + ids for rest, ids in parts), tuple(len(rest) for rest, _ in parts)
        return ResponseGroup(twin[:shared], responses, self.contrasts, self.reference, given, len(self.responses))


class Rows(NamedTuple):
    """Packed rows: NumPy or JAX arrays, under any leading axes."""

    tokens: Any  # [L]
    positions: Any  # [L] A token's depth in the tree. Zero in padding.
    reach: Any  # [L] The offset just past a token's last descendant.
    scored: Any  # [L] Offsets of the tokens of responses, then zeros.
    parents: Any  # [L] For each of those, the offset of the token that predicts it.
    token_reference: Any  # [L] And its log-probability under the reference, if the loss reads that.
    last: Any  # [R] The offset of a response's last token.
    lengths: Any  # [R] Tokens in a response. Zero in a spare slot.
    is_target: Any  # [R]
    contrasts: Any  # [R, C] Slots of a target's contrasts, then -1.
    reference: Any  # [R]
    swapped: Any  # [R] At the first label of an item that has a twin, the number of its targets. Elsewhere 0.

    def blank(self) -> "Rows":
        """A row of this shape that holds nothing."""
        zeros = Rows(*map(np.zeros_like, self))
        return zeros._replace(reach=empty_row(len(self.tokens)).reach, contrasts=zeros.contrasts - 1)


_TOKEN_FIELDS = Rows._fields[:6]


def response_slots(row_length: int) -> int:
    return max(row_length // 4, 16)


def empty_row(row_length: int, max_contrasts: int = 1) -> Rows:
    slots = response_slots(row_length)
    return Rows(
        tokens=np.zeros(row_length, np.int32),
        positions=np.zeros(row_length, np.int32),
        reach=np.arange(1, row_length + 1, dtype=np.int32),  # Padding sees itself, so no softmax is empty.
        scored=np.zeros(row_length, np.int32),
        parents=np.zeros(row_length, np.int32),
        token_reference=np.zeros(row_length, np.float32),
        last=np.zeros(slots, np.int32),
        lengths=np.zeros(slots, np.int32),
        is_target=np.zeros(slots, bool),
        contrasts=np.full((slots, max_contrasts), -1, np.int32),
        reference=np.zeros(slots, np.float32),
        swapped=np.zeros(slots, np.int32),
    )


def stack(rows: Iterable[AnyRows]) -> AnyRows:
    first, *rest = rows
    return first._make(map(np.array, zip(first, *rest, strict=True)))  # Quicker than np.stack on many small arrays.


def used_slots(rows: Rows) -> np.ndarray:
    """For each row, the token slots that are not padding."""
    return np.where(rows.lengths > 0, rows.last + 1, 0).max(axis=-1)


def shorten(row: Rows, row_length: int) -> Rows:
    """The same row with less padding. It keeps its response slots."""
    return row._replace(**{name: getattr(row, name)[:row_length] for name in _TOKEN_FIELDS})


def split(group: ResponseGroup, row_length: int) -> Iterator[ResponseGroup]:
    """Groups that each fit a row, with the same responses in the same order. For scoring only."""
    half = len(group.responses) // 2
    if half and not group.fits(row_length):
        for part in slice(half), slice(half, None):
            yield from split(ResponseGroup(group.prompt, group.responses[part], given=group.given[part]), row_length)
    elif group.responses:
        yield ResponseGroup(group.prompt, group.responses, given=group.given)


def assign(groups: Sequence[ResponseGroup], row_length: int) -> list[list[int]]:
    """The indices of the groups in each row, by best-fit decreasing."""
    if not groups:
        return []
    if misfit := next((group for group in groups if not group.fits(row_length)), None):
        raise CapoError(
            f"A prompt with {len(misfit.responses)} responses takes {misfit.size} tokens, "
            f"and does not fit batch.row_length={row_length}."
        )
    prompts = [group.prompt for group in groups]
    shared = _common_length(min(prompts), max(prompts))
    rows: list[list[int]] = []
    free_slots: list[int] = []
    open_rows: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for index in sorted(range(len(groups)), key=lambda i: -groups[i].size):
        tokens, slots = groups[index].size - shared, len(groups[index].responses)
        at = bisect.bisect_left(open_rows, (tokens, 0))
        while at < len(open_rows) and free_slots[open_rows[at][1]] < slots:
            del open_rows[at]
        if at < len(open_rows):
            free, row = open_rows.pop(at)
        else:
            free, row = row_length - shared, len(rows)
            rows.append([])
            free_slots.append(response_slots(row_length))
        rows[row].append(index)
        free_slots[row] -= slots
        bisect.insort(open_rows, (free - tokens, row))
    return rows


def lay_out(groups: Sequence[ResponseGroup], row_length: int, max_contrasts: int = 1) -> Rows:
    """One row. Responses take their slots in the order given."""
    row, sequences, lengths = empty_row(row_length, max_contrasts), list[Ids](), list[int]()
    references: dict[int, Any] = {}
    for group in groups:
        first = len(sequences)
        sequences += [group.prompt + response for response in group.responses]
        lengths += map(operator.sub, map(len, group.responses), group.given or itertools.repeat(0))
        references |= dict(enumerate(group.reference, start=first))
        if group.swapped:
            row.swapped[first + group.swapped] = len(group.contrasts)
        for slot, contrasts in enumerate(group.contrasts, start=first):
            row.is_target[slot] = True
            row.contrasts[slot, : len(contrasts)] = [first + contrast for contrast in contrasts]

    tokens, positions, path = list[int](), list[int](), list[int]()  # `path` has the last sequence's offsets.
    reach, parents, of_tokens = dict[int, int](), dict[int, int](), dict[int, float]()
    previous: Ids = ()
    for slot in sorted(range(len(sequences)), key=sequences.__getitem__):  # Sorted order is depth-first.
        sequence, start = sequences[slot], len(tokens)
        shared = _common_length(previous, sequence)
        reach |= dict.fromkeys(path[shared:], start)
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        path[shared:], previous = range(start, len(tokens)), sequence
        own = path[len(path) - lengths[slot] :]
        parents.update(zip(own, [0, *path][len(path) - lengths[slot] :], strict=False))
        if isinstance(reference := references.get(slot, 0.0), list | tuple):
            of_tokens.update(zip(own, reference, strict=True))
            reference = sum(reference)
        row.last[slot], row.reference[slot] = path[-1], reference

    reach |= dict.fromkeys(path, len(tokens))
    scored = sorted(parents)
    for array, values in (
        (row.tokens, tokens),
        (row.positions, positions),
        (row.reach, list(map(reach.__getitem__, range(len(tokens))))),
        (row.lengths, lengths),
        (row.scored, scored),
        (row.parents, list(map(parents.__getitem__, scored))),
        (row.token_reference, [of_tokens.get(offset, 0.0) for offset in scored] if of_tokens else []),
    ):
        array[: len(values)] = values
    return row


def _common_length(first: Ids, second: Ids) -> int:
    differing = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differing, min(len(first), len(second)))
