"""The loss of each target. docs/reference/method.md gives the formulas.

Shapes: B rows, R response slots, C contrasts, L labels.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from capo_jax.data.packing import Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.training import losses, scoring
from capo_jax.training.comparisons import Comparison, PreferenceLoss, mean_over_contrasts


def swap_divergence(logprobs_BR: jax.Array, labels: int) -> jax.Array:
    """[B, R]: the symmetric KL between the label distribution that starts at each slot, and the one that follows it."""
    slots_R2L = jnp.arange(logprobs_BR.shape[1])[:, None, None] + jnp.arange(2 * labels).reshape(2, labels)
    own_BRL, twin_BRL = jnp.moveaxis(jax.nn.log_softmax(logprobs_BR.take(slots_R2L, axis=1, mode="clip")), 2, 0)
    return ((jnp.exp(own_BRL) - jnp.exp(twin_BRL)) * (own_BRL - twin_BRL)).sum(axis=-1) / 2


@dataclasses.dataclass(frozen=True)
class Objective:
    """The default, with no preference loss, is SFT. Inside the step, each number is an array with one for each row."""

    loss: PreferenceLoss | None = None
    beta: float = 0.1
    nll_weight: float = 1.0
    preference_weight: float = 1.0
    labels: int = 0  # How many the task has, if there is a fairness term.
    fairness_weight: float = 0.0
    tokens: int = 0  # The most that a response has, if the loss reads single tokens.
    keywords: tuple[str, ...] = ()  # The loss's own,
    values: Any = ()  # and their values.
    length: Any = None  # The mean length of the batch's targets, which the step fills in.

    def split(self) -> tuple["Objective", dict[str, Any]]:
        """The part that is compiled, and the fields that the program takes as inputs.

        SFT is the default loss with no weight, so on rows of one shape the two share a program.
        """
        numbers: dict[str, Any] = {
            "beta": self.beta,
            "nll_weight": self.nll_weight,
            "preference_weight": self.preference_weight if self.loss else 0.0,
            "fairness_weight": self.fairness_weight,
            **({"values": self.values} if self.keywords else {}),
        }
        blank: Any = dict.fromkeys(numbers, 1.0)
        return dataclasses.replace(self, loss=self.loss or losses.pairwise, **blank), numbers

    def reports(self, metric: str) -> bool:
        return bool(self.loss) or metric not in PAIR_METRICS

    def sums(self, policy: Policy, base: Tree, weights: Tree, rows: Rows, adapter_B: jax.Array) -> dict[str, jax.Array]:
        logprobs_BS = scoring.scored_logprobs(policy, policy.variables(base, weights, adapter_B), rows)
        if not self.tokens:
            return self(scoring.summed(logprobs_BS, rows), rows)
        of_tokens = (scoring.by_token(own_BS, rows, self.tokens) for own_BS in (logprobs_BS, rows.token_reference))
        return self(scoring.summed(logprobs_BS, rows), rows, *of_tokens, scoring.token_mask(rows, self.tokens))

    def counts(self, rows: Rows) -> dict[str, jax.Array]:
        return {
            "tokens": jnp.where(rows.lengths > 0, rows.last + 1, 0).max(axis=1),
            "pairs": (rows.contrasts >= 0).sum(axis=(1, 2)),
            "length": jnp.where(rows.is_target, rows.lengths, 0).sum(axis=1),
            "paired": (rows.contrasts[..., 0] >= 0).sum(axis=1),
        }

    def __call__(self, logprobs_BR: jax.Array, rows: Rows, *of_tokens: jax.Array) -> dict[str, jax.Array]:
        """For each row, sums over its targets. "loss" is trained on, and the rest are watched."""
        lengths_BR = jnp.maximum(rows.lengths, 1)
        length = lengths_BR.mean(where=rows.is_target) if self.length is None else _of_rows(self.length)
        nll_BR = -logprobs_BR / length  # So that the mean over targets gives each token the same weight.
        sums = {"loss": _of_rows(self.nll_weight) * nll_BR, "nll": nll_BR, "logps/chosen": logprobs_BR}
        if self.loss:
            of_contrasts = jax.vmap(lambda values_R, slots_RC: values_R[slots_RC])
            valid_BRC, responses = rows.contrasts >= 0, Comparison(logprobs_BR, rows.reference, lengths_BR, *of_tokens)
            target = jax.tree.map(lambda values: values[:, :, None], responses)
            contrast = jax.tree.map(lambda values: of_contrasts(values, rows.contrasts), responses)
            margins_BRC = _of_rows(self.beta)[..., None] * (target.reward - contrast.reward)
            sums["loss"] += self._preference(self.loss, target, contrast, valid_BRC)
            sums |= {
                "logps/rejected": mean_over_contrasts(contrast.logprob, valid_BRC),
                "rewards/margins": mean_over_contrasts(margins_BRC, valid_BRC),
                "rewards/accuracies": mean_over_contrasts(margins_BRC > 0, valid_BRC),
            }
        sums = {name: jnp.where(rows.is_target, values, 0.0).sum(axis=1) for name, values in sums.items()}
        if self.labels:
            sums["swap_divergence"] = (rows.swapped * swap_divergence(logprobs_BR, self.labels)).sum(axis=1)
            sums["loss"] += self.fairness_weight * sums["swap_divergence"]
        return sums

    def _preference(self, loss: PreferenceLoss, target: Comparison, contrast: Comparison, valid_BRC: jax.Array) -> Any:
        """A loss is given one row at a time, so that its beta is a number. With no weight it has no effect at all."""

        def of_row(pair: Any, valid_RC: jax.Array, beta: Any, weight: jax.Array, values_K: jax.Array) -> jax.Array:
            pair = jax.tree.map(lambda x: jnp.where(weight > 0, x, jax.lax.stop_gradient(x))[None], pair)
            own = functools.partial(loss, **dict(zip(self.keywords, values_K, strict=True)))
            return jnp.where(weight > 0, weight * own(*pair, valid_RC[None], beta)[0], 0.0)

        beta_B, weight_B = (jnp.broadcast_to(number, len(valid_BRC)) for number in (self.beta, self.preference_weight))
        values_BK = jnp.broadcast_to(jnp.asarray(self.values), (len(valid_BRC), len(self.keywords)))
        return jax.vmap(of_row)((target, contrast), valid_BRC, beta_B, weight_B, values_BK)


# These are averaged over the targets that have a contrast, and the others over all targets.
PAIR_METRICS = ("logps/rejected", "rewards/margins", "rewards/accuracies")


def _of_rows(number: Any) -> jax.Array:
    return jnp.reshape(number, (-1, 1))
