import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from etils import epath

from capo_jax.data.pipeline import RowStream
from capo_jax.training import step
from capo_jax.training.checkpoints import Checkpoints
from capo_jax.training.loop import Trainer
from capo_jax.training.optimizers import Adam
from capo_jax.training.step import Recipe, Schedule
from tests import support
from tests.training.test_step import CAPO, trained

RULES = {
    "half_moment": functools.partial(optax.adam, mu_dtype=jnp.bfloat16),
    "stateless": optax.sgd,
    "factored": functools.partial(optax.adafactor, min_dim_size_to_factor=2),
    "random": lambda rate: optax.noisy_sgd(rate, key=jax.random.key(0)),
    "betas": Adam(0.5, 0.8),
}
QUICK = [name if name == "half_moment" else pytest.param(name, marks=pytest.mark.full) for name in RULES]


@pytest.mark.parametrize("name", QUICK)
def test_an_optimizer_moves_as_in_optax_and_its_state_survives_a_checkpoint(name, tiny_model, tmp_path):
    policy, base, mesh = support.load(tiny_model("llama"))
    recipe, theirs = Recipe(policy, CAPO, clip_norm=1e9, optimizer=RULES[name]), RULES[name](0.01)
    weights, *grads = (support.random_adapters(policy, base, seed=seed) for seed in range(3))
    expected = jax.tree.map(lambda w: w[0], weights)
    state, their_state = Trainer(recipe, base, mesh).start([weights]), theirs.init(expected)
    update = jax.jit(jax.vmap(lambda state, grads: step.update(recipe, state, grads, Schedule(0.01, 0, 9, 2))[0]))
    for number, own in enumerate(grads):
        saves = Checkpoints(epath.Path(tmp_path), is_light=not number)
        saves.save(number, update(state, own))
        saves.close()
        state = saves.restore(step.state_shapes(policy, 1, mesh, recipe.optimizer))
        changes, their_state = jax.jit(theirs.update)(jax.tree.map(lambda g: g[0], own), their_state, expected)
        expected = optax.apply_updates(expected, changes)
    assert support.relative_error(jax.tree.map(lambda w: w[0], state.weights), expected) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("rule", [optax.lamb, RULES["factored"]])
def test_adapters_end_as_they_would_alone_under_an_optimizer_that_takes_norms(rule, tiny_model):
    policy, base, mesh = support.load(tiny_model("llama"))
    trainer, rates = Trainer(Recipe(policy, CAPO, optimizer=rule), base, mesh), [1e-2, 3e-3]
    streams = [RowStream(support.packed(support.random_groups(n, seed=n), 64), n, 2, 1) for n in (3, 8)]
    weights = [support.random_adapters(policy, base, seed=seed) for seed in range(2)]
    together = trained(trainer, weights, streams, rates, [0.3, 0.3])
    for index in range(2):
        alone = trained(trainer, [weights[index]], [streams[index]], [rates[index]])
        assert support.relative_error(jax.tree.map(lambda x, i=index: x[i : i + 1], together), alone) < 1e-4
