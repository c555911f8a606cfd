"""The loss of each target. docs/method.md gives the formulas.

Shapes: B rows, R response slots, C contrasts, L labels.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from capo_jax.data.packing import Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.training.scoring import response_logprobs


class Comparison(NamedTuple):
    """One side of each pair: the targets [B, R, 1] or their contrasts [B, R, C]."""

    reward: jax.Array  # r(y) = log p(y|x) - log p_ref(y|x)
    length: jax.Array


def pairwise(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    return _mean(-jax.nn.log_sigmoid(beta * (target.reward - contrast.reward)), valid_BRC)


def softmax(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    rewards = jnp.concatenate([target.reward, jnp.where(valid_BRC, contrast.reward, -1e30)], axis=-1)
    return -jax.nn.log_softmax(beta * rewards)[..., 0]


def ipo(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    gap_BRC = target.reward / target.length - contrast.reward / contrast.length
    return _mean(jnp.square(gap_BRC - 1 / (2 * beta)), valid_BRC)


def swap_divergence(logprobs_BR: jax.Array, labels: int) -> jax.Array:
    """[B, R]: the symmetric KL between the label distribution that starts at each slot, and the one that follows it."""
    slots_R2L = jnp.arange(logprobs_BR.shape[1])[:, None, None] + jnp.arange(2 * labels).reshape(2, labels)
    own_BRL, twin_BRL = jnp.moveaxis(jax.nn.log_softmax(logprobs_BR.take(slots_R2L, axis=1, mode="clip")), 2, 0)
    return ((jnp.exp(own_BRL) - jnp.exp(twin_BRL)) * (own_BRL - twin_BRL)).sum(axis=-1) / 2


LOSSES: dict[str, Callable[[Comparison, Comparison, jax.Array, float], jax.Array]] = {
    "pairwise": pairwise,
    "softmax": softmax,
    "ipo": ipo,
}


@dataclasses.dataclass(frozen=True)
class Objective:
    """The default, with no preference loss, is SFT."""

    loss: str | None = None
    beta: float = 0.1
    nll_weight: float = 1.0
    source: str = ""  # A hash of a registered loss, so that an edited one is compiled anew.
    preference_weight: float = 1.0
    labels: int = 0  # How many the task has, if there is a fairness term.
    fairness_weight: float = 0.0

    def split(self) -> tuple["Objective", dict[str, float]]:
        """The part that is compiled, and the fields that the program takes as inputs.

        SFT is the default loss with no weight, so on rows of one shape the two share a program.
        """
        numbers = {
            "beta": self.beta,
            "nll_weight": self.nll_weight,
            "preference_weight": self.preference_weight if self.loss else 0.0,
            "fairness_weight": self.fairness_weight,
        }
        blank: Any = dict.fromkeys(numbers, 1.0)
        return dataclasses.replace(self, loss=self.loss or "pairwise", **blank), numbers

    def reports(self, metric: str) -> bool:
        return bool(self.loss) or metric not in PAIR_METRICS

    def sums(self, policy: Policy, base: Tree, weights: Tree, rows: Rows, adapter_B: jax.Array) -> dict[str, jax.Array]:
        return self(response_logprobs(policy, policy.variables(base, weights, adapter_B), rows), rows)

    def counts(self, rows: Rows) -> dict[str, jax.Array]:
        return {
            "tokens": jnp.where(rows.lengths > 0, rows.last + 1, 0).max(axis=1),
            "pairs": (rows.contrasts >= 0).sum(axis=(1, 2)),
            "paired": (rows.contrasts[..., 0] >= 0).sum(axis=1),
        }

    def __call__(self, logprobs_BR: jax.Array, rows: Rows) -> dict[str, jax.Array]:
        """For each row, sums over its targets. "loss" is trained on, and the rest are watched."""
        lengths_BR = jnp.maximum(rows.lengths, 1)
        nll_BR = -logprobs_BR / lengths_BR
        sums = {"loss": self.nll_weight * nll_BR, "nll": nll_BR, "logps/chosen": logprobs_BR}
        if self.loss:
            of_contrasts = jax.vmap(lambda values_R, slots_RC: values_R[slots_RC])
            valid_BRC, rewards_BR = rows.contrasts >= 0, logprobs_BR - rows.reference
            target = Comparison(rewards_BR[..., None], lengths_BR[..., None])
            contrast = Comparison(*(of_contrasts(values, rows.contrasts) for values in (rewards_BR, lengths_BR)))
            margins_BRC = self.beta * (target.reward - contrast.reward)
            sums["loss"] += self.preference_weight * LOSSES[self.loss](target, contrast, valid_BRC, self.beta)
            sums |= {
                "logps/rejected": _mean(of_contrasts(logprobs_BR, rows.contrasts), valid_BRC),
                "rewards/margins": _mean(margins_BRC, valid_BRC),
                "rewards/accuracies": _mean(margins_BRC > 0, valid_BRC),
            }
        sums = {name: jnp.where(rows.is_target, values, 0.0).sum(axis=1) for name, values in sums.items()}
        if self.labels:
            sums["swap_divergence"] = (rows.swapped * swap_divergence(logprobs_BR, self.labels)).sum(axis=1)
            sums["loss"] += self.fairness_weight * sums["swap_divergence"]
        return sums


# These are averaged over the targets that have a contrast, and the others over all targets.
PAIR_METRICS = ("logps/rejected", "rewards/margins", "rewards/accuracies")


def _mean(values_BRC: jax.Array, valid_BRC: jax.Array) -> jax.Array:
    return jnp.where(valid_BRC, values_BRC, 0.0).sum(axis=-1) / jnp.maximum(valid_BRC.sum(axis=-1), 1)
