import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from capo_jax.data import demo, packing
from capo_jax.data.encoding import Codec
from capo_jax.data.packing import ResponseGroup
from capo_jax.data.pipeline import RowStream
from capo_jax.models import export
from capo_jax.training import optimizers, step
from capo_jax.training.inference import Runner
from capo_jax.training.loop import Hyperparameters, Trainer
from capo_jax.training.losses import LOSSES
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Recipe, Schedule
from tests import support

CAPO = Objective(LOSSES["pairwise"], beta=0.3)


def gradients(recipe, base, weights, rows):
    return jax.jit(functools.partial(step.gradients, recipe))(base, weights, packing.stack(rows))


@pytest.mark.parametrize(
    ("kind", "loss", "trl_loss"),
    [
        ("llama", "pairwise", "sigmoid"),
        pytest.param("gpt_neo", "pairwise", "sigmoid", marks=pytest.mark.full),
        pytest.param("llama", "softmax", "sigmoid", marks=pytest.mark.full),
        pytest.param("llama", "ipo", "ipo", marks=pytest.mark.full),
    ],
)
def test_one_contrast_gives_trls_loss_and_gradients(kind, loss, trl_loss, tiny_model, tokenizer, tmp_path):
    from third_party import trl_reference

    policy, base, mesh = support.load(tiny_model(kind))
    adapter, codec = support.random_adapters(policy, base), Codec(tokenizer, demo.TASK)
    export.write_peft_adapter(policy, adapter, "", tmp_path)
    items = list(demo.generate_items("dev"))[:4]
    pairs = [
        {"prompt": demo.TASK.prompt(item.inputs)}
        | {
            side: demo.TASK.response(a.label, a.explanation)
            for side, a in zip(("chosen", "rejected"), item.annotations, strict=False)
        }
        for item in items
    ]
    expected_loss, expected = trl_reference.dpo_loss_and_gradients(tiny_model(kind), tmp_path, pairs, 0.1, trl_loss)

    groups = [
        ResponseGroup(codec.prompt(i.inputs).ids, tuple(codec.response(a).ids for a in i.annotations[:2]), ((1,),))
        for i in items
    ]
    scores = Runner(policy, base, {}, mesh, 128).score(groups)
    rows = support.packed(
        [dataclasses.replace(b, reference=tuple(s)) for b, s in zip(groups, scores, strict=True)], 128
    )
    grads, metrics = gradients(
        Recipe(policy, Objective(LOSSES[loss], 0.1, nll_weight=0), len(rows)), base, adapter, rows
    )
    assert abs(expected_loss - np.log(2)) > 0.001  # The policy differs from its reference.
    assert metrics["loss"][0] == pytest.approx(expected_loss, rel=1e-4)
    assert support.relative_error(dict(export.peft_tensors(policy.model, grads)), expected) < 1e-4


def test_full_tuning_gives_pytorchs_gradients_of_the_mean_over_all_tokens(tiny_model):
    import torch

    from capo_jax.models.weights import named_tensors
    from third_party import transformers_reference

    policy, base, _ = support.load(tiny_model("gpt_neo"), rank=0)
    groups = [ResponseGroup((5, 6, 7), ((8, 9),), ((),)), ResponseGroup((10,), (tuple(range(11, 20)),), ((),))]
    rows = [packing.lay_out([group], 64) for group in groups]
    recipe = Recipe(policy, Objective(), rows_per_adapter=2, microbatches=2)
    grads, _ = gradients(recipe, {}, support.random_adapters(policy, base), rows)
    theirs = transformers_reference.load(tiny_model("gpt_neo"))
    tokens = torch.tensor([[5, 6, 7, 8, 9, 0, 0, 0, 0, 0], list(range(10, 20))])
    theirs(tokens, labels=tokens.masked_fill((tokens < 8) | (tokens == 10), -100)).loss.backward()
    ours = dict(named_tensors(policy.model, jax.tree.map(lambda g: g[0], grads["params"])))
    assert support.relative_error(ours, {name: w.grad.numpy() for name, w in theirs.named_parameters()}) < 1e-4


def test_packing_microbatches_and_remat_leave_the_gradient_alone(tiny_model):
    policy, base, _ = support.load(tiny_model("llama"))
    weights, groups = support.random_adapters(policy, base), support.random_groups(6)
    one_each = [packing.lay_out([group], 64, 2) for group in groups]
    one_each += [packing.empty_row(64, 2)] * 2
    expected = gradients(Recipe(policy, CAPO, 8), base, weights, one_each)
    for microbatches in (2, 8):
        assert (
            support.relative_error(gradients(Recipe(policy, CAPO, 8, microbatches), base, weights, one_each), expected)
            < 1e-5
        )

    remat = dataclasses.replace(policy, model=policy.model.clone(remat=True))
    grads, metrics = gradients(Recipe(remat, CAPO), base, weights, [packing.lay_out(groups, 320, 2)])
    assert support.relative_error((grads, metrics["loss"]), (expected[0], expected[1]["loss"])) < 1e-5


def test_the_update_is_optaxs_adamw(tiny_model):
    policy, base, _ = support.load(tiny_model("llama"))
    recipe, schedule = Recipe(policy, CAPO, clip_norm=0.5, weight_decay=0.1), Schedule(0.03, 2, 6)
    rates = [0.01, 0.02, 0.03, 0.0225, 0.015, 0.0075]
    reference = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(lambda i: jnp.array(rates)[i], weight_decay=0.1)
    )

    def draw(seed):
        return jax.tree.map(lambda w: w[0], support.random_adapters(policy, base, seed=seed))

    expected = draw(0)
    state, their_state = step.State(expected, optimizers.initial(recipe.optimizer, expected)), reference.init(expected)
    for seed in range(1, 7):
        state, _ = step.update(recipe, state, draw(seed), schedule)
        updates, their_state = reference.update(draw(seed), their_state, expected)
        expected = optax.apply_updates(expected, updates)
    assert support.relative_error(state.weights, expected) < 1e-5


@pytest.mark.parametrize("name", step.SCHEDULES)
def test_a_schedule_falls_as_optaxs_does(name):
    theirs = {"linear": optax.linear_schedule(0.3, 0, 8), "cosine": optax.cosine_decay_schedule(0.3, 8)}
    expected = [0.1, 0.2, *map(theirs.get(name, lambda _: 0.3), range(8))]
    schedule = Schedule(0.3, 2, 10, list(step.SCHEDULES).index(name))
    np.testing.assert_allclose(schedule.learning_rate(jnp.arange(10)), expected, rtol=1e-5)


def trained(trainer, weights, streams, rates, betas=None):
    state = trainer.start(support.as_device(weights))
    batches = trainer.batches(streams, [0] * len(streams))
    numbers = [dataclasses.replace(CAPO, beta=beta).split()[1] for beta in betas] if betas else [None]
    own = [Hyperparameters(s.steps, rate, 0.3, numbers=n) for s, rate, n in zip(streams, rates, numbers, strict=True)]
    for state, _ in trainer.steps(state, batches, own):  # noqa: B007, B020
        pass
    return jax.device_get(state)


@pytest.mark.parametrize("microbatches", [1, 8], ids=["at once", "row by row"])
def test_four_adapters_with_their_own_rates_and_betas_together_equal_four_alone(microbatches, tiny_model):
    policy, base, mesh = support.load(tiny_model("llama"))
    trainer = Trainer(Recipe(policy, CAPO, 2, clip_norm=0.3, weight_decay=0.5), base, mesh)
    rates, betas = [1e-2, 3e-3, 1e-3, 2e-2], [0.3, 0.1, 1.0, 0.03]
    streams = [RowStream(support.packed(support.random_groups(n, seed=n), 64), n, 2, 2) for n in (2, 5, 8, 11)]
    weights = [support.random_adapters(policy, base, seed=seed) for seed in range(4)]
    group = dataclasses.replace(trainer, recipe=dataclasses.replace(trainer.recipe, microbatches=microbatches))
    together = trained(group, weights, streams, rates, betas)
    assert together.optimizer.count.tolist() == [stream.steps for stream in streams]
    assert len({stream.steps for stream in streams}) == 4
    for index in range(4):
        alone = trained(trainer, [weights[index]], [streams[index]], [rates[index]], [betas[index]])
        assert support.relative_error(jax.tree.map(lambda x, i=index: x[i : i + 1], together), alone) < 1e-4


def test_bfloat16_compute_keeps_scores_and_state_in_float32(tiny_model):
    exact, exact_base, mesh = support.load(tiny_model("llama"))
    policy, base, _ = support.load(tiny_model("llama"), dtype=jnp.bfloat16)
    weights, groups = support.random_adapters(policy, base), support.random_groups(3)
    assert {w.dtype.name for w in jax.tree.leaves(base) if w.ndim == 3} == {"bfloat16"}
    scores = np.array(Runner(policy, base, weights, mesh, 64).score(groups))
    np.testing.assert_allclose(scores, Runner(exact, exact_base, weights, mesh, 64).score(groups), rtol=0.01)
    assert (scores != scores.astype(jnp.bfloat16)).all()

    # An update far below bfloat16's resolution still moves the weights.
    state = trained(
        Trainer(Recipe(policy, CAPO), base, mesh), [weights], [RowStream(support.packed(groups, 64), 0, 1, 1)], [1e-6]
    )
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim > 1} == {"float32"}
    assert all((a != b).mean() > 0.9 for a, b in zip(*map(jax.tree.leaves, (state.weights, weights)), strict=True))


def test_an_overfitted_model_stops_unaided(tiny_model):
    policy, base, mesh = support.load(tiny_model("gpt_neo"), rank=0)
    (group,) = support.random_groups(1, responses=1)
    stream = RowStream(support.packed([group], 64), 0, 60, 1)
    state = trained(
        Trainer(Recipe(policy, Objective()), {}, mesh), [support.random_adapters(policy, base)], [stream], [2e-2]
    )
    [[continuation]] = Runner(policy, {}, state.weights, mesh).generate([group.prompt], [0], [0.0], 30, eos=0)
    assert continuation == (group.responses[0][:-1], True)
