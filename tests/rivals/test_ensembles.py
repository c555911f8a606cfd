from math import log

import numpy as np
import pytest
import scipy.special

from capo_jax.evaluation.metrics import soft_labels
from capo_jax.rivals import ensembles
from capo_jax.rivals.ensembles import Evidence, Options


def pairs(positive):
    return np.stack([1 - positive, positive], axis=-1).astype(np.float32)


def planted(seed, noises):
    """Members see each item's true logit through noise. With None they see nothing of it."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, 2.5, 300)
    seen = [rng.normal(0, 2.5, 300) if noise is None else truth + rng.normal(0, noise, 300) for noise in noises]
    return Evidence.of(pairs(scipy.special.expit(seen)), pairs(rng.binomial(5, scipy.special.expit(truth)) / 5))


def test_the_losses_match_a_worked_example():
    dev = Evidence.of(pairs(np.array([[0.9, 0.2], [0.5, 0.4]])), pairs(np.array([1.0, 0.25])))
    weights = np.array([0.75, 0.25])  # So the ensemble says 0.8 and 0.25.
    f1, manhattan = (0.8 + 0.75) / 2, (0.4 + 0) / 2
    plain = -(log(0.8) + 0.25 * log(0.25) + 0.75 * log(0.75)) / 2
    balanced = -((log(0.8) + 0.25 * log(0.25)) / (2 * 0.625) + 0.75 * log(0.75) / (2 * 0.375)) / 2
    reliabilities = (0.9 * 0.2**0.25 * 0.8**0.75) ** 0.5 * (0.5 * 0.4**0.25 * 0.6**0.75) ** 0.5
    diversity = 2 * 0.75 * 0.25 * reliabilities * (0.4 + 0.2) / 2
    assert ensembles.wel_loss(weights, dev) == pytest.approx(1 - f1 + plain + manhattan, rel=1e-5)
    assert ensembles.edo_loss(weights, dev, 3.0) == pytest.approx(1 - f1 + balanced - 3 * diversity, rel=1e-5)
    plain = -(log(0.8) + 0.25 * log(0.25) + 0.75 * log(0.75)) / 2
    assert ensembles.edo_loss(weights, dev, 0.0, balanced=False) == pytest.approx(1 - f1 + plain, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_edo_drops_useless_members_and_beats_the_train_mean(seed):
    noises = [None, 1.5, 1.5, None, 1.5, None, 1.5, 1.5]
    dev, test = planted(seed, noises), planted(seed + 10, noises)
    found = ensembles.edo(dev, Options(seed=seed))
    kept = [noise for noise, weight in zip(noises, found.weights_K, strict=True) if weight]
    assert None not in kept and len(kept) >= 3 and found.weights_K.sum() == pytest.approx(1)

    def error(predicted):
        return soft_labels.cross_entropy(np.asarray(predicted), test.shares_NC).mean()

    assert error(test.mixed(found.weights_K)) < error(test.mixed(np.full(8, 1 / 8))) < error(dev.shares_NC.mean(axis=0))


def test_the_sign_of_diversity_moves_disagreement_as_it_says():
    dev = planted(0, [0.5, 0.5, 0.5, 1, 1, 2, 2, 3])

    def spread(sign, coefficient):
        weights, about = ensembles.edo(dev, Options(sign, coefficient))
        assert (about["diversity_sign"], about["diversity_coefficient"]) == (sign, coefficient)
        return weights @ np.square(dev.members_KNC - dev.mixed(weights)).sum(axis=-1).mean(axis=-1)

    assert spread("keep", 10) > spread("keep", 1) > spread("suppress", 1) >= spread("suppress", 10)


def test_the_baselines_prefer_good_members():
    dev = planted(0, [None, 1, 1, None, 1, None, 1, 1])
    assert ensembles.top5(dev, Options()).weights_K.tolist() == [0, 0.2, 0.2, 0, 0.2, 0, 0.2, 0.2]
    assert ensembles.wel(dev, Options()).weights_K[[0, 3, 5]].sum() < 0.02
    assert ensembles.top5(planted(0, [1, 1]), Options()).weights_K.tolist() == [0.5, 0.5]
