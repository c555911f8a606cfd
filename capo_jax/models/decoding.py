"""Batched decoding with a key-value cache.

A row holds one prompt and all its samples, so the prompt is run and cached once. The cache is the
prompt's P slots, then one slot for each sample at each step. A sample's noise depends only on its
row's seed, its index and the step, so it is the same in any batch.

Shapes: B prompts, P prompt slots, S samples, T steps, V vocabulary, N texts that are kept.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from capo_jax.models.adapters import Policy
from capo_jax.models.attention import Memory
from capo_jax.models.axes import Tree, constrain
from capo_jax.models.transformer import View, causal_view


class Dice(NamedTuple):
    """All that decides a text besides its logits. Each is [B, S], and a temperature of 0 is greedy."""

    seeds: jax.Array
    samples: jax.Array
    temperatures: jax.Array


class Draft(NamedTuple):
    """Texts whose tokens are chosen up to `step`, and EOS after that."""

    step: jax.Array
    tokens_BST: jax.Array
    lengths_B: jax.Array  # Of the prompts.
    dice: Dice
    cache: Memory


@functools.partial(jax.jit, static_argnames=("policy", "temperatures", "steps", "eos"))
def begin(
    policy: Policy,
    base: Tree,
    adapter: Tree,
    prompts_BP: jax.Array,
    lengths_B: jax.Array,
    seeds_B: jax.Array,
    temperatures: tuple[float, ...],
    steps: int,
    eos: int,
) -> Draft:
    """The first token of one text for each temperature. Prompts are padded on the right, and a row may be empty."""
    variables, (rows, prompt_slots), samples = policy.variables(base, adapter), prompts_BP.shape, len(temperatures)
    view = causal_view(prompt_slots, rows)
    view = view._replace(positions_BT=jnp.where(view.positions_BT < lengths_B[:, None], view.positions_BT, 0))
    hidden_BPD, memory = policy.apply(variables, prompts_BP, view)

    dice = Dice(*jnp.broadcast_arrays(seeds_B[:, None], jnp.arange(samples), jnp.array(temperatures, jnp.float32)))
    hidden_BSD = jnp.repeat(hidden_BPD[jnp.arange(rows), lengths_B - 1][:, None], samples, axis=1)
    first_BS = _choose(hidden_BSD, _head(policy, variables), dice, 0)
    tokens_BST = jnp.full((rows, samples, steps), eos, jnp.int32)
    tokens_BST = tokens_BST.at[:, :, 0].set(jnp.where(lengths_B[:, None] > 0, first_BS, eos))
    room = [(0, 0), (0, 0), (0, 0), (0, steps * samples), (0, 0)]
    return _placed(Draft(jnp.int32(0), tokens_BST, lengths_B, dice, jax.tree.map(lambda x: jnp.pad(x, room), memory)))


@functools.partial(jax.jit, static_argnames=("policy", "eos"), donate_argnames="draft")
def extend(policy: Policy, base: Tree, adapter: Tree, draft: Draft, last_step: int, eos: int) -> Draft:
    """Chooses tokens up to `last_step`, or until every text has ended."""
    variables, (rows, samples, steps) = policy.variables(base, adapter), draft.tokens_BST.shape
    head_VD, offsets_P = _head(policy, variables), jnp.arange(_prompt_slots(draft))
    in_prompt_BP = offsets_P < draft.lengths_B[:, None]
    slot_step, slot_sample = jnp.divmod(jnp.arange(steps * samples), samples)
    cache_positions = jnp.concatenate([offsets_P * in_prompt_BP, draft.lengths_B[:, None] + slot_step], axis=1)

    def advance(draft: Draft) -> Draft:
        step, tokens_BS = draft.step, draft.tokens_BST[:, :, draft.step]
        positions_BS = jnp.broadcast_to(draft.lengths_B[:, None] + step, tokens_BS.shape)
        own_past = (slot_sample == jnp.arange(samples)[:, None]) & (slot_step < step)
        masks = (in_prompt_BP[:, None], own_past, jnp.eye(samples, dtype=bool))
        mask = jnp.concatenate([jnp.broadcast_to(m, (rows, samples, m.shape[-1])) for m in masks], axis=-1)
        view = View(positions_BS, jnp.concatenate([cache_positions, positions_BS], axis=1), mask)
        hidden_BSD, new = policy.apply(variables, tokens_BS, view, draft.cache)
        at = len(offsets_P) + step * samples
        cache = jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, at, 3), draft.cache, new)
        next_BS = jnp.where(tokens_BS == eos, eos, _choose(hidden_BSD, head_VD, draft.dice, step + 1))
        return draft._replace(step=step + 1, tokens_BST=draft.tokens_BST.at[:, :, step + 1].set(next_BS), cache=cache)

    def unfinished(draft: Draft) -> jax.Array:
        return (draft.step < last_step) & (draft.tokens_BST[:, :, draft.step] != eos).any()

    return _placed(jax.lax.while_loop(unfinished, advance, draft))


@jax.jit
def narrow(draft: Draft, rows_N: jax.Array, samples_N: jax.Array) -> Draft:
    """Only these texts, each in a row of its own."""
    (_, samples, steps), prompt_slots = draft.tokens_BST.shape, _prompt_slots(draft)

    def own_cache(row: jax.Array, sample: jax.Array) -> Memory:
        slots = jnp.concatenate([jnp.arange(prompt_slots), prompt_slots + jnp.arange(steps) * samples + sample])
        return jax.tree.map(lambda x_LBKCH: x_LBKCH[:, row, :, slots].transpose(1, 2, 0, 3), draft.cache)

    tokens_N1T, dice = jax.tree.map(lambda x: x[rows_N, samples_N][:, None], (draft.tokens_BST, draft.dice))
    cache = jax.vmap(own_cache, out_axes=1)(rows_N, samples_N)
    return _placed(Draft(draft.step, tokens_N1T, draft.lengths_B[rows_N], dice, cache))


def _choose(hidden_BSD: jax.Array, head_VD: jax.Array, dice: Dice, step: jax.Array | int) -> jax.Array:
    def pick(logits_V: jax.Array, die: Dice) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(die.seeds), step), die.samples)
        noisy_V = logits_V / die.temperatures + jax.random.gumbel(key, logits_V.shape)
        return jnp.where(die.temperatures > 0, noisy_V, logits_V).argmax()

    logits_BSV = jnp.einsum("bsd,vd->bsv", hidden_BSD, head_VD, preferred_element_type=jnp.float32)
    return jax.vmap(jax.vmap(pick))(logits_BSV, dice)


def _head(policy: Policy, variables: Tree) -> jax.Array:
    return constrain(policy.model.head(variables["params"]), "vocab", None)


def _prompt_slots(draft: Draft) -> int:
    return draft.cache.keys.shape[3] - draft.tokens_BST[0].size


def _placed(draft: Draft) -> Draft:
    """The cache is sharded, and every host can read the rest."""
    rest = jax.tree.map(lambda x: constrain(x, *[None] * x.ndim), draft[:-1])
    return Draft._make((*rest, jax.tree.map(lambda x: constrain(x, None, "batch", "heads", None, None), draft.cache)))
