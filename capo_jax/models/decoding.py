"""Batched decoding with a key-value cache, in a loop that stays on the device.

A row holds a few prompts as a prefix tree, which is run and cached once, and all the texts that continue them. With A
adapters, row i is adapter i mod A's. A sample's noise depends only on its seed, its index and the step, so it is the
same in any batch.

Shapes: B rows, L slots for their prompts, Q texts in a row, T steps, V vocabulary.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from capo_jax.models.adapters import Policy, stack
from capo_jax.models.attention import KVCache, Past
from capo_jax.models.axes import Tree, constrain
from capo_jax.models.layers import product, true_float32
from capo_jax.models.sampling import sample
from capo_jax.models.transformer import TokenLayout, tree_layout


class PromptTrees(NamedTuple):
    """Each is [B, L], as in `packing.Rows`."""

    tokens: Any
    positions: Any
    reach: Any


class Texts(NamedTuple):
    """Each is [B, Q], and `tokens` is [B, Q, T]."""

    tokens: Any  # Chosen up to the step.
    live: Any  # Whether it has yet to end.
    ids: Any  # The caller's, since texts move when a batch narrows.
    prompt_ends: Any  # The offset of its prompt's last token.
    seeds: Any
    samples: Any
    temperatures: Any  # Zero is greedy.


class DecodeState(NamedTuple):
    step: jax.Array
    texts: Texts
    trees: PromptTrees
    prompt_cache: KVCache  # Both as in `Past`.
    text_cache: KVCache


class Until(NamedTuple):
    """Decoding pauses at `step`, or once no row has more than `live` texts that go on."""

    step: int
    live: int


@functools.partial(jax.jit, static_argnames=("policy", "block"))
@true_float32()
def begin(
    policy: Policy,
    base: Tree,
    adapters: Sequence[Tree],
    trees: PromptTrees,
    texts: Texts,
    eos: int,
    until: Until,
    block: int,
) -> DecodeState:
    """The prefill, and then decoding. The texts' cache is kept in blocks of `block` steps."""
    variables, (rows, count, steps) = policy.variables(base, stack(adapters)), texts.tokens.shape
    hidden_BLD, cache = policy.apply(variables, trees.tokens, tree_layout(trees.positions, trees.reach))
    step = jnp.int32(0)
    texts = _choose(texts, _logits(policy, variables, _take(hidden_BLD, texts.prompt_ends)), step, eos)

    layers, _, heads, _, width = cache.keys.shape
    shape = layers, -(-steps // block), rows, count, heads, block, width
    empty = KVCache._make(jnp.zeros(shape, x.dtype) for x in cache)
    state = DecodeState(step, texts, trees, KVCache(cache.keys.mT, cache.values), empty)
    return _decode(policy, variables, state, eos, until)


@functools.partial(jax.jit, static_argnames="policy", donate_argnames="state")
@true_float32()
def extend(
    policy: Policy, base: Tree, adapters: Sequence[Tree], state: DecodeState, eos: int, until: Until
) -> DecodeState:
    return _decode(policy, policy.variables(base, stack(adapters)), state, eos, until)


@functools.partial(jax.jit, static_argnames=("policy", "kept"))
@true_float32()
def extend_fewer(
    policy: Policy, base: Tree, adapters: Sequence[Tree], state: DecodeState, eos: int, until: Until, kept: int
) -> DecodeState:
    """Goes on with `kept` texts in each row, among which are all that are live."""
    kept_BQ = jnp.argsort(~state.texts.live, axis=1)[:, :kept]
    of_row = jax.vmap(lambda x, kept_Q: x[:, :, kept_Q], in_axes=(2, 0), out_axes=2)
    state = state._replace(
        texts=jax.tree.map(lambda x: _take(x, kept_BQ), state.texts),
        text_cache=jax.tree.map(lambda x: of_row(x, kept_BQ), state.text_cache),
    )
    return _decode(policy, policy.variables(base, stack(adapters)), state, eos, until)


def _decode(policy: Policy, variables: Tree, state: DecodeState, eos: int, until: Until) -> DecodeState:
    prompt_cache = jax.tree.map(lambda x: constrain(x, None, "batch", "heads", None, None), state.prompt_cache)
    layers, blocks, *_, block, _ = state.text_cache.keys.shape

    def decode_step(carry: tuple[jax.Array, Texts, KVCache]) -> tuple[jax.Array, Texts, KVCache]:
        step, texts, cache = carry
        layout = _layout(state.trees, texts.prompt_ends, step, blocks * block)
        past = Past(jnp.arange(layers), prompt_cache, cache, step)
        hidden_BQD, new = policy.apply(variables, texts.tokens[:, :, step], layout, past)

        def write(old: jax.Array, new_lBKQH: jax.Array) -> jax.Array:
            update = new_lBKQH.swapaxes(2, 3)[:, None, ..., None, :]
            written = jax.lax.dynamic_update_slice(old, update, (0, step // block, 0, 0, 0, step % block, 0))
            return constrain(written, None, None, "batch", None, "heads", None, None)

        texts = _choose(texts, _logits(policy, variables, hidden_BQD), step + 1, eos)
        return step + 1, texts, jax.tree.map(write, cache, new)

    def goes_on(carry: tuple[jax.Array, Texts, KVCache]) -> jax.Array:
        step, texts, _ = carry
        return (step < until.step) & (texts.live.sum(axis=1).max() > until.live)

    step, texts, text_cache = jax.lax.while_loop(goes_on, decode_step, (state.step, state.texts, state.text_cache))
    step, texts = jax.tree.map(lambda x: constrain(x, *[None] * x.ndim), (step, texts))  # Every host reads these.
    return DecodeState(step, texts, state.trees, prompt_cache, text_cache)


def _layout(trees: PromptTrees, ends_BQ: jax.Array, step: jax.Array, slots: int) -> TokenLayout:
    """A token's keys are its row's prompts', the `slots` of its own text, and last its own."""
    ends_BQ1, lengths_BQ = ends_BQ[..., None], _take(trees.positions, ends_BQ) + 1
    in_prompt_BQL = (jnp.arange(trees.reach.shape[1]) <= ends_BQ1) & (ends_BQ1 < trees.reach[:, None])

    def join(of_prompts: jax.Array, of_text: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.broadcast_to(x, (*ends_BQ.shape, x.shape[-1])) for x in (of_prompts, of_text)], -1)

    return TokenLayout(
        lengths_BQ + step,
        join(trees.positions[:, None], lengths_BQ[..., None] + jnp.append(jnp.arange(slots), step)),
        join(in_prompt_BQL, jnp.append(jnp.arange(slots) < step, True)),
    )


def _logits(policy: Policy, variables: Tree, hidden_BQD: jax.Array) -> jax.Array:
    head_VD = constrain(policy.model.head(variables["params"]), "vocab", None)
    return product("bqd,vd->bqv", hidden_BQD, head_VD, preferred_element_type=jnp.float32)


def _choose(texts: Texts, logits_BQV: jax.Array, step: jax.Array, eos: int) -> Texts:
    """Each text's token at `step`."""

    def pick(logits_V: jax.Array, seed: jax.Array, index: jax.Array, temperature: jax.Array) -> jax.Array:
        return sample(logits_V, temperature, jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), index))

    chosen_BQ = jax.vmap(jax.vmap(pick))(logits_BQV, texts.seeds, texts.samples, texts.temperatures)
    tokens_BQT = jax.lax.dynamic_update_index_in_dim(texts.tokens, chosen_BQ, step, axis=2)
    return texts._replace(tokens=tokens_BQT, live=texts.live & (chosen_BQ != eos))


@jax.vmap
def _take(row: jax.Array, offsets: jax.Array) -> jax.Array:
    return row[offsets]
