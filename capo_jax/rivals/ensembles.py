"""Ways to weight an ensemble's frozen members, from their predictions on dev.

EDO is Ensemble Diversity Optimization (Cui, Huang and Abeynayake, arXiv 2607.08493). The formulas are our own.

Shapes: K members, N items, C labels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from capo_jax import seeds
from capo_jax.evaluation.metrics.soft_labels import DISTANCES
from capo_jax.models.layers import true_float32
from capo_jax.rivals import losses

SIGNS = {"keep": (1,), "suppress": (-1,), "auto": (1, -1)}

_COEFFICIENTS = (0.1, 0.3, 1.0, 3.0)
_FOLDS = 5
_STEPS = 400
_TEMPERATURES = (1.0, 0.1)  # Of the Gumbel-Softmax, at the first step and the last.


@dataclasses.dataclass(frozen=True)
class Options:
    """The config's `edo` section. A `coefficient` of 0 is chosen on dev."""

    sign: str = "auto"
    coefficient: float = 0.0
    l2: float = 0.01
    calibration: str = "cross_entropy"
    seed: int = 0
    balanced: bool = True


class Weighting(NamedTuple):
    weights_K: np.ndarray
    about: dict[str, Any]


class Evidence(NamedTuple):
    """`counts_N` says how much each item counts, and adds up to 1."""

    members_KNC: Any
    shares_NC: Any
    counts_N: Any

    @classmethod
    def of(cls, members_KNC: np.ndarray, shares_NC: np.ndarray) -> "Evidence":
        counts_N = np.full(len(shares_NC), 1 / len(shares_NC), np.float32)
        return cls(members_KNC, shares_NC / shares_NC.sum(axis=-1, keepdims=True), counts_N)

    def mixed(self, weights_K: jax.Array) -> jax.Array:
        return jnp.einsum("k,knc->nc", weights_K, self.members_KNC)


def soft_f1(predicted_NC: jax.Array, dev: Evidence) -> jax.Array:
    """Micro-F1 against the majority label, with probabilities in the place of counts."""
    hits_N = (predicted_NC * losses.majority(dev.shares_NC)).sum(axis=-1)
    return 2 * (hits_N @ dev.counts_N) / (predicted_NC.sum(axis=-1) @ dev.counts_N + 1)


def cross_entropy(predicted_NC: jax.Array, dev: Evidence, balanced: bool = False) -> jax.Array:
    """`balanced` weights each label by the inverse of its frequency."""
    frequencies_C = dev.counts_N @ dev.shares_NC
    weights_C = 1 / (len(frequencies_C) * jnp.maximum(frequencies_C, 1e-6)) if balanced else 1
    return -(weights_C * dev.shares_NC * jnp.log(predicted_NC + 1e-12)).sum(axis=-1) @ dev.counts_N


def reliability(dev: Evidence) -> jax.Array:
    """For each member, the geometric mean of the probability that it gives to an annotator's label."""
    return jnp.exp(-cross_entropy(dev.members_KNC, dev))


def disagreement(dev: Evidence) -> jax.Array:
    """[K, K]: the total variation between two members, times the reliability of both."""
    gaps_KKN = jnp.abs(dev.members_KNC[:, None] - dev.members_KNC).sum(axis=-1) / 2
    return gaps_KKN @ dev.counts_N * jnp.outer(reliability(dev), reliability(dev))


def wel_loss(weights_K: jax.Array, dev: Evidence) -> jax.Array:
    predicted_NC = dev.mixed(weights_K)
    manhattan = jnp.abs(predicted_NC - dev.shares_NC).sum(axis=-1) @ dev.counts_N
    return 1 - soft_f1(predicted_NC, dev) + cross_entropy(predicted_NC, dev) + manhattan


def edo_loss(weights_K: jax.Array, dev: Evidence, diversity: jax.Array | float, balanced: bool = True) -> jax.Array:
    """Without the L2 term. A positive `diversity` keeps disagreement, and a negative one suppresses it."""
    predicted_NC = dev.mixed(weights_K)
    fit = 1 - soft_f1(predicted_NC, dev) + cross_entropy(predicted_NC, dev, balanced)
    return fit - diversity * weights_K @ disagreement(dev) @ weights_K


def uniform(dev: Evidence, _: Options) -> Weighting:
    return Weighting(np.full(len(dev.members_KNC), 1 / len(dev.members_KNC)), {"weighting": "uniform"})


def top5(dev: Evidence, _: Options) -> Weighting:
    is_right_KN = np.take_along_axis(dev.shares_NC.T, dev.members_KNC.argmax(axis=-1), 0) == dev.shares_NC.max(axis=-1)
    is_best_K = np.argsort(np.argsort(-is_right_KN.mean(axis=1), kind="stable")) < 5
    return Weighting(is_best_K / is_best_K.sum(), {"weighting": "equal for the five best by dev micro-F1"})


def wel(dev: Evidence, _: Options) -> Weighting:
    return Weighting(np.asarray(_fit_wel(dev)), {"weighting": "fitted on dev: soft F1, cross-entropy, Manhattan"})


def edo(dev: Evidence, options: Options) -> Weighting:
    coefficients = (options.coefficient,) if options.coefficient else _COEFFICIENTS
    candidates = [sign * coefficient for coefficient in coefficients for sign in SIGNS[options.sign]]
    fit = functools.partial(_fit_edo, l2=options.l2, seed=options.seed, balanced=options.balanced)
    folds_N = seeds.generator(options.seed, "edo").permutation(len(dev.counts_N)) % _FOLDS

    def held_out_error(diversity: float) -> float:
        """Weights are fitted on dev too, so a candidate is judged on items that its fit has not seen."""
        predicted_NC = np.zeros_like(dev.shares_NC)
        for fold in set(folds_N.tolist()):
            counts_N = np.float32(folds_N != fold) / max((folds_N != fold).sum(), 1)
            weights_K = fit(dev._replace(counts_N=counts_N), diversity)
            predicted_NC[folds_N == fold] = np.asarray(dev.mixed(weights_K))[folds_N == fold]
        return float(DISTANCES[options.calibration](predicted_NC, dev.shares_NC).mean())

    diversity = min(candidates, key=held_out_error) if len(candidates) > 1 else candidates[0]
    fit_term = "class-weighted cross-entropy" if options.balanced else "cross-entropy"
    about = {
        "weighting": f"fitted on dev, with the size: soft F1, {fit_term}, L2, diversity",
        "diversity_sign": "keep" if diversity > 0 else "suppress",
        "diversity_coefficient": abs(diversity),
        "calibration_metric": options.calibration,
    }
    return Weighting(np.asarray(fit(dev, diversity)), about)


@jax.jit
@true_float32()
def _fit_wel(dev: Evidence) -> jax.Array:
    start_K = jnp.zeros(len(dev.members_KNC))
    return jax.nn.softmax(_descend(lambda logits_K, _: wel_loss(jax.nn.softmax(logits_K), dev), start_K))


@functools.partial(jax.jit, static_argnames="balanced")
@true_float32()
def _fit_edo(dev: Evidence, diversity: float, l2: float, seed: int, balanced: bool) -> jax.Array:
    """An ensemble of size k is the k most reliable members. The size is drawn by Gumbel-Softmax while it is learnt."""
    ranks_K = jnp.argsort(jnp.argsort(-reliability(dev)))

    def weights(logits_K: jax.Array, sizes_K: jax.Array) -> jax.Array:
        inclusion_K = jnp.cumsum(sizes_K[::-1])[::-1][ranks_K]
        return losses.normalised(jax.nn.softmax(logits_K) * inclusion_K)

    def loss(logits_2K: jax.Array, step: jax.Array) -> jax.Array:
        logits_K, size_logits_K = logits_2K
        noise_K = jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), step), size_logits_K.shape)
        sizes_K = jax.nn.softmax((size_logits_K + noise_K) / jnp.geomspace(*_TEMPERATURES, _STEPS)[step])
        return edo_loss(weights(logits_K, sizes_K), dev, diversity, balanced) + l2 * jnp.square(logits_K).sum()

    logits_K, size_logits_K = _descend(loss, jnp.zeros((2, len(ranks_K))))
    return weights(logits_K, jax.nn.one_hot(size_logits_K.argmax(), len(ranks_K)))


def _descend(loss: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """Adam on all of dev at once. There are at most two numbers for each member."""
    adam = optax.adam(optax.linear_schedule(0.1, 0, _STEPS))

    def advance(step: jax.Array, carry: tuple) -> tuple:
        updates, state = adam.update(jax.grad(loss)(carry[0], step), carry[1])
        return carry[0] + updates, state

    return jax.lax.fori_loop(0, _STEPS, advance, (start, adam.init(start)))[0]
