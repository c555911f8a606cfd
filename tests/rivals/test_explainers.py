import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup
from capo_jax.rivals import bridge
from capo_jax.rivals.blocks import Block
from capo_jax.rivals.bridge import PREFIX_TOKENS, BridgedPolicy, JointObjective
from capo_jax.rivals.classifier import Classifier, Head
from capo_jax.rivals.passport import Passport
from capo_jax.training import step
from capo_jax.training.inference import Runner
from capo_jax.training.objectives import Objective
from tests import support

ITEMS = Block(
    np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32),
    *(np.zeros(2, np.int32), np.ones(2, bool), np.ones((2, 2), np.float32)),
    *(np.array([[0, 1], [0, 1]]), np.ones((2, 2, 1), np.float32), np.array([np.eye(2, dtype=bool)] * 2)),
)


def bridged(folder, joint=False):
    plain, base, mesh = support.load(folder)
    policy = BridgedPolicy(plain.model, plain.rank, plain.alpha, classifier=Classifier(Head(8, 2, 2), 4), joint=joint)
    return Runner(policy, {"decoder": base, "items": ITEMS}, support.random_adapters(policy, base), mesh, 64)


def test_given_tokens_are_context_and_not_part_of_the_score(tiny_model):
    runner, responses = support.runner(tiny_model("llama")), ((9, 10, 11, 12, 0), (9, 10, 13, 0))
    shared, *alone = runner.score(
        [
            ResponseGroup((5, 6), responses, given=(2, 3)),
            ResponseGroup((5, 6, 9, 10), ((11, 12, 0),)),
            ResponseGroup((5, 6, 9, 10, 13), ((0,),)),
        ]
    )
    assert shared == pytest.approx([score for (score,) in alone], abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt_neo", marks=pytest.mark.full)])
def test_a_prefix_that_equals_some_tokens_embeddings_acts_as_those_tokens(kind, tiny_model):
    runner, words = bridged(tiny_model(kind)), tuple(range(20, 20 + PREFIX_TOKENS))
    cues = [bridge.prefix_cue(ITEMS, row, slot) for row in range(2) for slot in range(2)]
    scores = runner.score([ResponseGroup((5, 6), tuple((*cue, 7, 8) for cue in cues), given=(PREFIX_TOKENS,) * 4)])[0]
    assert len(set(scores)) == 4  # Each item and each annotator has a prefix of its own.

    table, output = runner.base["decoder"][runner.policy.model.TABLES[0]]["weight"], runner.adapter["bridge"]["output"]
    output["kernel"], output["bias"] = 0 * output["kernel"], 10 * np.asarray(table)[list(words)].reshape(1, -1)
    prompts = [(5, 6, *cues[3], 9), (5, 6, *words, 9)]
    soft, hard = runner.score([ResponseGroup(prompt, ((7, 8),)) for prompt in prompts])
    assert soft == pytest.approx(hard, abs=1e-4)
    soft, hard = runner.generate(prompts, [0, 0], [0.0, 1.0], 6, eos=0)
    assert soft == hard


@pytest.mark.full
def test_the_classifier_learns_only_when_it_is_trained_jointly(tiny_model):
    cue, passport = bridge.prefix_cue(ITEMS, 1, 1), Passport((1.0, 1.0))
    rows = packing.stack(bridge.training_rows([ResponseGroup((5, 6), ((*cue, 7, 8),), given=(PREFIX_TOKENS + 1,))], 64))
    runner = bridged(tiny_model("llama"))
    for joint, objective in (False, Objective()), (True, JointObjective(passport=passport)):
        recipe = step.Recipe(dataclasses.replace(runner.policy, joint=joint), objective)
        grads, metrics = jax.jit(step.gradients, static_argnums=0)(recipe, runner.base, runner.adapter, rows)
        learns = {name: any(jnp.abs(g).max() > 0 for g in jax.tree.leaves(own)) for name, own in grads.items()}
        assert learns == {"lora": True, "bridge": True, "head": joint}
    head = {"params": jax.tree.map(lambda w: w[0], runner.adapter["head"])}
    logits = runner.policy.classifier.head.apply(head, ITEMS.inputs, ITEMS.annotators, ITEMS.traits)[1]
    expected = metrics["nll"][0] + passport.cell_loss(logits[1, 1], ITEMS.given[1, 1])
    assert metrics["loss"][0] == pytest.approx(float(expected), rel=1e-5)
