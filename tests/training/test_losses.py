"""The losses that read more than a reward, and what the losses converge to."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import capo_jax
from capo_jax.data import packing
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.encoding import Codec
from capo_jax.data.examples import make_examples, with_equals
from capo_jax.data.packing import ResponseGroup
from capo_jax.data.tasks import Task
from capo_jax.methods.table import METHODS
from capo_jax.models import export
from capo_jax.training import losses
from capo_jax.training.comparisons import Comparison, fields_read
from capo_jax.training.inference import Runner, score_together
from capo_jax.training.step import Recipe
from tests import support
from tests.training.test_step import gradients

# Responses share their first tokens, so in the row they branch in their middles.
GROUPS = [
    ResponseGroup((5, 6, 7), ((8, 9, 10, 11), (8, 9, 12), (13,)), ((1, 2),)),
    ResponseGroup((5, 14), ((15, 16), (15, 17, 18, 19, 20)), ((1,),)),
]


def objective(method="capo", **settings):
    return METHODS[method].objective(capo_jax.load_config("smoke", settings))


@pytest.mark.parametrize("name", ["simpo", "token_dpo"])
def test_loss_and_gradient_are_those_of_the_papers_formula_in_pytorch(name, tiny_model, tmp_path):
    import peft
    import torch

    from third_party import transformers_reference

    policy, base, mesh = support.load(tiny_model("llama"))
    adapter = support.random_adapters(policy, base)
    export.write_peft_adapter(policy, adapter, "", tmp_path)
    frozen, model = (transformers_reference.load(tiny_model("llama")) for _ in range(2))
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)

    def reward(prompt, response):
        ids = torch.tensor([prompt + response])
        ours, theirs = (
            each(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(response)), response]
            for each in (model, frozen)
        )
        return ours.mean() if name == "simpo" else (0.7 ** torch.arange(len(response)) * (ours - theirs)).sum()

    expected = 0
    for group in GROUPS:
        chosen, *rejected = (reward(group.prompt, response) for response in group.responses)
        margins = 2.0 * (chosen - torch.stack(rejected)) - (0.8 if name == "simpo" else 0)
        expected = expected - torch.nn.functional.logsigmoid(margins).mean() / len(GROUPS)
    expected.backward()

    [scores] = score_together([(Runner(policy, base, {}, mesh, 64), GROUPS)], tokens=8)
    references = [
        [own[: len(r)] for r, own in zip(g.responses, s, strict=True)] for g, s in zip(GROUPS, scores, strict=True)
    ]
    row = packing.lay_out([dataclasses.replace(g, reference=r) for g, r in zip(GROUPS, references, strict=True)], 64, 2)
    settings = {"capo.loss": name, "capo.beta": 2, "capo.nll_weight": 0, "simpo.margin": 0.8, "token_dpo.decay": 0.7}
    grads, metrics = gradients(Recipe(policy, objective(**settings)), base, adapter, [row])
    theirs = {n.replace(".default", ""): w.grad.numpy() for n, w in model.named_parameters() if w.requires_grad}
    assert metrics["loss"][0] == pytest.approx(expected.item(), rel=1e-4)
    assert support.relative_error(dict(export.peft_tensors(policy.model, grads)), theirs) < 1e-4


def test_token_dpo_on_a_worked_example():
    def side(logprobs, reference):
        return Comparison(None, None, None, jnp.array([[[logprobs]]]), jnp.array([[[reference]]]))

    # With a decay of 1/2, the target's reward is 1 + 2/2 - 4/4 = 1, and the contrast's is -1 + 0/2 = -1.
    target, contrast = side([-1.0, -1.0, -5.0], [-2.0, -3.0, -1.0]), side([-3.0, -2.0, 0.0], [-2.0, -2.0, 0.0])
    found = losses.token_dpo(target, contrast, jnp.ones((1, 1, 1), bool), 0.25, decay=0.5)
    assert found.item() == pytest.approx(np.log(1 + np.exp(-0.25 * 2)))


def test_a_trace_shows_what_a_loss_reads():
    assert {name: fields_read(loss, 2, 4) for name, loss in losses.LOSSES.items()} == {
        "pairwise": {"logprob", "reference"},
        "softmax": {"logprob", "reference"},
        "ipo": {"logprob", "reference", "length"},
        "simpo": {"logprob", "length"},
        "token_dpo": {"token_logprobs", "token_reference"},
    }


def test_nce_ends_near_the_persons_distribution_and_capo_far_from_it(tokenizer):
    """The model is a table of four labels' probabilities. Twelve people overlap, and eight of them are contrasts."""
    rng, task = np.random.default_rng(0), Task("Say.", "{text}", tuple("abcd"), needs_explanation=False)
    person, crowd = np.array([0.45, 0.3, 0.15, 0.1]), np.array([0.15, 0.25, 0.3, 0.3])
    people = {"target": person} | {f"other{number}": crowd for number in range(11)}
    items = [
        Item(str(i), {"text": "x"}, tuple(Annotation(n, "abcd"[rng.choice(4, p=p)], "") for n, p in people.items()))
        for i in range(1000)
    ]
    policy = ContrastPolicy(task)
    examples, _ = make_examples(items, "target", Codec(tokenizer, task), 64, policy)
    labels = np.zeros((len(items), 16), int)
    for own, example in zip(labels, examples, strict=True):
        own[: len(example.annotations)] = ["abcd".index(example.item.annotations[i].label) for i in example.annotations]

    def divergence(loss, reference, keeps_equal):
        groups = (
            dataclasses.replace(e.group, contrasts=with_equals(e, policy)) if keeps_equal else e.group for e in examples
        )
        rows = packing.stack(packing.lay_out([group], 64, 8) for group in groups)
        rows = rows._replace(reference=np.log(reference)[labels])
        both = jax.jit(jax.value_and_grad(lambda logits: loss(jax.nn.log_softmax(logits)[labels], rows)["loss"].mean()))
        best = scipy.optimize.minimize(lambda x: jax.tree.map(np.float64, both(x)), np.log(person), jac=True).x
        return scipy.stats.entropy(person, jax.nn.softmax(best))

    pooled = np.mean(list(people.values()), axis=0)
    assert scipy.stats.entropy(person, pooled) > 0.25
    assert divergence(objective("capo_nce"), pooled, True) < 0.005
    assert divergence(objective("capo_nce", **{"capo_nce.nll_weight": 0}), pooled, True) < 0.01
    assert divergence(objective("capo", **{"capo.nll_weight": 0}), person, False) > 1
    assert divergence(objective("capo"), person, False) > 0.02
