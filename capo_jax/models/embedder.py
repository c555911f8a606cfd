"""Sentence embeddings from a BERT: the mean of its last hidden states, at unit length."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax.models import axes
from capo_jax.models.layers import true_float32
from capo_jax.models.sources import ENCODERS, Source
from capo_jax.models.transformer import TokenLayout, Transformer, check_bounds
from capo_jax.models.weights import load_weights
from capo_jax.progress import progress_bar

Text = str | tuple[str, ...]  # Two are read together, with the tokenizer's separator between them.
Key = TypeVar("Key")

_ROWS = 4
_MAX_TOKENS = 256  # What all-MiniLM-L6-v2 is published with.


def mean_pooled(
    model: Transformer, params: axes.Tree, tokens_BT: jax.Array, owners_BT: jax.Array, texts: int
) -> jax.Array:
    """For each packed row, the embeddings of all `texts`: zero for those that own none of its tokens."""
    mask_BTT = owners_BT[:, :, None] == owners_BT[:, None]
    positions_BT = jnp.tril(mask_BTT, -1).sum(axis=-1)
    hidden_BTD, _ = model.apply({"params": params}, tokens_BT, TokenLayout(positions_BT, positions_BT, mask_BTT))
    total_BND = jnp.einsum("btn,btd->bnd", jax.nn.one_hot(owners_BT, texts, dtype=hidden_BTD.dtype), hidden_BTD)
    return total_BND * jax.lax.rsqrt(jnp.square(total_BND).sum(axis=-1, keepdims=True) + 1e-12)


@functools.partial(jax.jit, static_argnames="model")
@true_float32()
def _embed(model: Transformer, params: axes.Tree, tokens_BT: jax.Array, starts_BT: jax.Array) -> jax.Array:
    """For each token of packed rows, the embedding of its text, which begins at the offset `starts_BT`."""
    positions_BT, mask_BTT = jnp.arange(tokens_BT.shape[1]) - starts_BT, starts_BT[:, :, None] == starts_BT[:, None]
    hidden_BTD, _ = model.apply({"params": params}, tokens_BT, TokenLayout(positions_BT, positions_BT, mask_BTT))
    total_BTD = mask_BTT.astype(hidden_BTD.dtype) @ hidden_BTD
    return total_BTD / jnp.linalg.norm(total_BTD, axis=-1, keepdims=True)


def tokenize(tokenizer: Any, texts: Sequence[Text], limit: int) -> list[list[int]]:
    return tokenizer(list(texts), truncation=True, max_length=limit, split_special_tokens=True)["input_ids"]


def padded(encoded: Sequence[Sequence[int]], rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens [rows, length], and lengths [rows]. A spare row has one token, so that its mean is defined."""
    tokens_BT, lengths_B = np.zeros((rows, length), np.int32), np.ones(rows, np.int32)
    for row, ids in enumerate(encoded):
        tokens_BT[row, : len(ids)], lengths_B[row] = ids, max(len(ids), 1)
    return tokens_BT, lengths_B


class Embedder:
    """Runs on this process's first device, and remembers each text that it has embedded."""

    def __init__(self, source: Source, max_tokens: int = _MAX_TOKENS) -> None:
        mesh = jax.sharding.Mesh(np.reshape(jax.local_devices()[:1], (1, 1, 1)), axes.MESH_AXES)
        self._model = source.build(ENCODERS)
        self._params = load_weights(source, self._model, jnp.float32, mesh)
        self._tokenizer = source.load_tokenizer()
        self._limit = min(max_tokens, self._model.arch.max_positions)
        self.tokens = 0  # How many it has read.
        self._known: dict[Text, np.ndarray] = {}

    def __call__(
        self, texts: Sequence[Text], title: str | None = None, after_batch: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        new = sorted(set(texts) - self._known.keys())
        encoded = dict(zip(new, tokenize(self._tokenizer, new, self._limit), strict=True)) if new else {}
        rows = pack({text: ids or [0] for text, ids in encoded.items()}, self._limit)
        with progress_bar(title, -(-len(rows) // _ROWS)) as advance:
            for first in range(0, len(rows), _ROWS):
                self._run(rows[first : first + _ROWS])
                advance()
                after_batch()
        self.tokens += sum(map(len, encoded.values()))
        return np.array([self._known[text] for text in texts]).reshape(len(texts), self._model.arch.width)

    def _run(self, rows: Sequence[Mapping[Text, list[int]]]) -> None:
        tokens_BT, starts_BT = np.zeros((2, _ROWS, self._limit), np.int32)
        places = {}
        for row, own in enumerate(rows):
            start = 0
            for text, ids in own.items():
                places[text], end = (row, start), start + len(ids)
                tokens_BT[row, start:end], starts_BT[row, end:], start = ids, end, end
        check_bounds(self._model.arch, tokens_BT, self._limit)
        vectors_BTD = np.asarray(_embed(self._model, self._params, tokens_BT, starts_BT))
        self._known |= {text: vectors_BTD[place].copy() for text, place in places.items()}


def pack(encoded: Mapping[Key, list[int]], length: int) -> list[dict[Key, list[int]]]:
    """Rows of one length, so that one program serves all texts. Each takes the longest texts that still fit."""
    waiting, rows = sorted(encoded, key=lambda text: len(encoded[text])), []
    while waiting:
        row, free = {}, length
        while fitting := bisect.bisect_right(waiting, free, key=lambda text: len(encoded[text])):
            text = waiting.pop(fitting - 1)
            row[text], free = encoded[text], free - len(encoded[text])
        rows.append(row)
    return rows
