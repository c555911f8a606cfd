"""Each loss against an example worked by hand."""

from math import exp, log

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.metrics.soft_labels import chosen_labels
from capo_jax.rivals import blocks, losses
from capo_jax.rivals.classifier import Classifier, Head, LabelObjective
from capo_jax.rivals.passport import Passport

SOFTMAX = jnp.log(jnp.array([0.5, 0.3, 0.2]))
SIGMOID = jax.scipy.special.logit(jnp.array([0.8, 0.4]))
TASK = Task("", "{text}", ("a", "b"), multilabel=True)


@pytest.mark.parametrize(
    ("loss", "logits", "shares", "expected"),
    [
        (losses.majority_vote, SOFTMAX, [0.25, 0.75, 0], -log(0.3)),
        (losses.majority_vote, SOFTMAX, [0.5, 0, 0.5], -(log(0.5) + log(0.2)) / 2),
        (losses.soft_ce, SOFTMAX, [0.25, 0.75, 0], -0.25 * log(0.5) - 0.75 * log(0.3)),
        (losses.soft_ce, SOFTMAX, [0.5, 1, 0.5], -0.25 * log(0.5) - 0.5 * log(0.3) - 0.25 * log(0.2)),
        (losses.soft_md, SOFTMAX, [0.25, 0.75, 0], 0.25 + 0.45 + 0.2),
        (losses.soft_bce, SIGMOID, [1, 0.25], -(log(0.8) + 0.25 * log(0.4) + 0.75 * log(0.6)) / 2),
    ],
)
def test_soft_label_losses(loss, logits, shares, expected):
    assert loss(logits, jnp.array(shares)) == pytest.approx(expected, rel=1e-5)


def table(*items, panel=("P", "Q"), task=TASK, traits=None):
    items = [Item(str(i), {}, tuple(Annotation(*vote, "") for vote in votes)) for i, votes in enumerate(items)]
    inputs = np.random.default_rng(0).normal(size=(len(items), 4)).astype(np.float32)
    return blocks.tabulate(task, items, blocks.Panel(panel, traits or {}), inputs, np.zeros(len(items), np.int32))


def test_passports_loss_is_focal_bce_plus_the_soft_label_term():
    block, logits = table(["Pa", "Qa", "Qb"]), jax.scipy.special.logit(jnp.array([[[0.8, 0.4], [0.6, 0.1]]]))
    of_p = -(3 * 0.2**2 * log(0.8) + 0.4**2 * log(0.6)) / 2
    of_q = -(3 * 0.4**2 * log(0.6) + 5 * 0.9**2 * log(0.1)) / 2
    soft = -(log(0.7) + 0.5 * log(0.25) + 0.5 * log(0.75)) / 2
    loss = Passport((3.0, 5.0), soft_weight=0.5)(logits, block)
    assert loss[0] == pytest.approx((of_p + of_q) / 2 + 0.5 * soft, rel=1e-5)
    assert Passport.of(TASK, table(["Pa", "Qa", "Qb"], ["Pa"], ["Qa"])).positive_weights == (1 / 4, 3.0)


def test_on_a_scale_it_is_the_ratings_error_plus_the_distance_of_their_kernels():
    block = table(["P0", "Q2"], task=Task("", "", ("0", "1", "2"), ordinal=True))
    edge = exp(-0.5) / (1 + 2 * exp(-0.5))  # Both are rated 1, so each end of the scale gets this.
    loss = Passport((1.0,) * 3, ordinal=True)(jnp.zeros((1, 2, 1)), block)
    assert loss[0] == pytest.approx(1 / 2 + 2 * (0.5 - edge) / 2, rel=1e-5)


@pytest.mark.parametrize("ordinal", [False, True])
def test_empty_slots_padding_and_absent_annotators_get_no_gradient(ordinal):
    (block,) = table(["Pa", "Qb"], ["Pb"], panel=("O", "P", "Q")).cut(3)
    block = block._replace(annotators=np.maximum(block.annotators, 0))  # Empty slots now point at O.
    passport = Passport((2.0, 2.0), ordinal)
    of_logits = jax.grad(lambda x: (passport(x, block) * block.is_target).sum())(jnp.ones((3, 2, passport.outputs)))
    assert np.abs(of_logits).sum(axis=-1).astype(bool).tolist() == [[True, True], [True, False], [False, False]]

    classifier = Classifier(Head(8, passport.outputs, 3), 4)
    head = classifier.initial_head(0, jnp.zeros(passport.outputs))
    weights, rows = jax.tree.map(lambda x: x[None], ({"head": jax.tree.map(lambda w: w + 0.1, head)}, block))
    grads = jax.jit(
        jax.grad(lambda w: LabelObjective(passport).sums(classifier, {}, w, rows, np.array([0]))["loss"][0])
    )
    assert np.abs(grads(weights)["head"]["embeddings"][0]).sum(axis=-1).astype(bool).tolist() == [False, True, True]


def test_an_unseen_annotator_gets_the_mean_embedding_and_their_own_traits():
    traits = {"P": {"age": "20", "land": "x"}, "Q": {"age": "40", "land": "y"}, "R": {"age": "50", "land": "z"}}
    block = table(["Pa", "Ra", "Sa"], traits=traits)
    assert block.annotators.tolist() == [[0, -1, -1]]
    assert block.traits.tolist() == [[[1, -1, 1, 0], [1, 2, 0, 0], [1, 0, 0, 0]]]
    head = Head(8, 2, annotators=2)
    params = Classifier(head, 4, 4).initial_head(0, jnp.zeros(2))
    averaged = {**params, "embeddings": params["embeddings"].mean(axis=0, keepdims=True).repeat(2, axis=0)}
    hidden, expected = (
        head.apply({"params": p}, block.inputs, block.annotators, block.traits)[0] for p in (params, averaged)
    )
    assert np.isclose(hidden, expected, atol=1e-6).all(axis=-1).tolist() == [[False, True, True]]


def test_thresholds_have_the_fewest_errors_and_choose_the_labels():
    block = table(["Pa"], ["Pb"], ["Pa", "Pb"], ["Pb", "Qa"])
    found = np.zeros(block.given.shape) + 0.99  # Empty slots would spoil any threshold.
    found[block.given.any(axis=-1)] = [[0.9, 0.1], [0.7, 0.305], [0.8, 0.4], [0.6, 0.35], [0.9, 0.2]]
    thresholds = Passport((1.0, 1.0)).thresholds(found, block.given)
    assert thresholds.tolist() == [0.71, 0.3]
    assert chosen_labels(TASK, np.array([0.75, 0.4]), thresholds) == ["b", "a"]
    assert chosen_labels(TASK, np.array([0.7, 0.1]), thresholds) == ["a"]
    assert chosen_labels(Task("", "", ("a", "b")), np.array([0.75, 0.4]), thresholds) == ["b"]


def test_intensities_weight_the_shares():
    votes = [("P", "a", "3"), ("Q", "a", "1"), ("Q", "b", "")]
    item = Item("0", {}, tuple(Annotation(name, label, "", intensity=size) for name, label, size in votes))
    assert blocks.intensity_shares(TASK, [item])[0] == pytest.approx([(1 + 1 / 3) / 2, 1 / 2])


def test_members_see_one_annotation_an_item_or_one_annotator():
    block = table(*[["Pa", "Qb", "Rb"]] * 600, ["Qa"], panel=("P", "Q", "R"))
    first, second = (blocks.one_random_annotation(block, list(map(str, range(601))), seed).shares for seed in (0, 1))
    assert set(first.ravel()) == {0, 1} and first[-1].tolist() == [1, 0]
    assert first[:, 0].mean() == pytest.approx(1 / 3, abs=0.06)
    assert (first != second).mean() == pytest.approx(4 / 9, abs=0.06)
    assert blocks.one_annotator(block, 0).shares.tolist() == [[1, 0]] * 600
