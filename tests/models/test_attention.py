"""Long rows, whose mask is never made whole, against the same rows with a whole mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capo_jax.data import packing
from capo_jax.models import transformer
from capo_jax.models.adapters import Policy
from capo_jax.models.sources import Source
from capo_jax.training import costs
from capo_jax.training.scoring import response_logprobs
from tests import support


def loss_of(policy, base):
    return lambda adapter, rows: response_logprobs(policy, policy.variables(base, adapter), rows).sum()


@pytest.mark.parametrize("kind", ["gpt_neo", *(pytest.param(k, marks=pytest.mark.full) for k in ("llama", "gemma3"))])
def test_queries_in_turns_give_the_same_gradient(kind, tiny_model, monkeypatch):
    policy, base, _ = support.load(tiny_model(kind))
    rows = support.as_device(packing.stack(support.packed(support.random_groups(70, longest=20), 1348)[:2]))
    adapter = support.random_adapters(policy, base)
    assert packing.used_slots(rows).max() > 1280 > transformer.LONG_ROW  # The last turn is not full.
    in_turns = jax.jit(jax.value_and_grad(loss_of(policy, base)))(adapter, rows)
    monkeypatch.setattr(transformer, "LONG_ROW", np.inf)
    assert support.relative_error(in_turns, jax.jit(jax.value_and_grad(loss_of(policy, base)))(adapter, rows)) < 1e-4


@pytest.mark.full
def test_memory_grows_with_a_rows_length_and_not_its_square(tiny_model):
    policy, base, _ = support.load(tiny_model("llama"))

    def total(adapter, tokens):
        layout = transformer.tree_layout(tokens, tokens)
        return policy.apply(policy.variables(base, adapter), tokens, layout)[0].sum()

    def scratch(length):
        lowered = jax.jit(jax.grad(total)).lower(support.random_adapters(policy, base), jnp.zeros((1, length), int))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 4.4 * scratch(4096)


@pytest.mark.parametrize("kind", ["gemma3", "gpt_neo"])
def test_flops_count_the_keys_that_the_masks_show(kind, tiny_model):
    policy, rows = Policy(Source(str(tiny_model(kind))).build()), support.packed(support.random_groups(6), 64)
    arch, batch, work = policy.model.arch, packing.stack(rows), costs.measure(rows)
    layout, is_used = (
        transformer.tree_layout(batch.positions, batch.reach),
        np.arange(64) < packing.used_slots(batch)[:, None],
    )
    visible = [int(np.array(layout.within(window))[is_used].sum()) for window in arch.windows]
    assert min(visible) < max(visible)
    attention = costs.flops(policy, work, training=False) - costs.flops(policy, work._replace(by_position=()), False)
    assert attention == 4 * arch.heads * arch.head_width * sum(visible)
