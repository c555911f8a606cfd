import dataclasses

import jax
import numpy as np
import pytest

from capo_jax.errors import CapoError
from capo_jax.methods.backbone import find_source
from capo_jax.models.adapters import blend
from capo_jax.models.weights import load_weights
from tests import support


def test_a_fresh_adapter_changes_nothing(tiny_model):
    runner, groups = support.runner(tiny_model("gpt_neo")), support.random_groups(2)
    fresh = dataclasses.replace(runner, adapter=runner.policy.initial_lora(1))
    np.testing.assert_allclose(fresh.score(groups), runner.score(groups), rtol=1e-6)


def test_a_seed_keeps_its_adapter_across_releases(tiny_model):
    factors = support.load(tiny_model("llama"))[0].initial_lora(7)["lora"]["layers"]
    for index, name in enumerate(sorted(factors)):
        key, shape = jax.random.fold_in(jax.random.key(7), 2 * index), factors[name]["a"].shape
        expected = jax.random.uniform(key, shape, np.float32, -(shape[-1] ** -0.5), shape[-1] ** -0.5)
        np.testing.assert_allclose(factors[name]["a"], expected, atol=1e-7)


def test_only_targets_get_factors_and_theirs_are_drawn_as_among_all(tiny_model):
    policy = support.load(tiny_model("llama"))[0]
    among_all = policy.initial_lora(1)["lora"]["layers"]
    chosen = dataclasses.replace(policy, targets=("v_proj", "up_proj")).initial_lora(1)["lora"]["layers"]
    assert chosen.keys() == {"self_attn.v_proj", "mlp.up_proj"}
    jax.tree.map(np.testing.assert_array_equal, chosen, {name: among_all[name] for name in chosen})
    with pytest.raises(CapoError, match=r"lora\.targets.*query_key_value"):
        dataclasses.replace(policy, targets=("query_key_value",))


@pytest.mark.parametrize("rank", [4, 0])
def test_a_blend_mixes_weight_updates(rank, tiny_model):
    policy, base, _ = support.load(tiny_model("llama"), rank)
    first = support.random_adapters(policy, base)
    second = support.random_adapters(policy, jax.tree.map(lambda w: 2 * w, base), seed=1)
    expected = jax.tree.map(lambda a, b: 0.7 * a + 0.3 * b, policy.merged(base, first), policy.merged(base, second))
    assert support.relative_error(policy.merged(base, blend([first, second], [0.7, 0.3])), expected) < 1e-6


def test_a_preset_keeps_its_weights_across_releases(tiny_model):
    """Stored adapters of a preset rest on weights that are drawn again from the seed."""
    source = find_source("llama-nano")
    weights = load_weights(source, source.build(), np.float32, support.load(tiny_model("llama"))[2], seed=0)
    assert sum(float(w.sum()) for w in jax.tree.leaves(weights)) == pytest.approx(85.456, rel=1e-4)
