"""User Passport (Sarumi, Welch and Braun 2026): the loss on each annotator's labels, and how labels are read off.

Shapes: N items, S slots, C labels, O outputs (C, or one rating on a scale), K cells (an annotator on an item).
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax.data.tasks import Task
from capo_jax.rivals import losses
from capo_jax.rivals.blocks import Block

_THRESHOLDS = np.array(sorted(np.arange(5, 96) / 100, key=lambda threshold: abs(threshold - 0.5)))


@dataclasses.dataclass(frozen=True)
class Passport:
    """
    Attributes:
        positive_weights: For each label, how many times as often it is not given as given.
        bandwidth: Of the kernel around a rating, in steps of the scale.
    """

    positive_weights: tuple[float, ...]
    ordinal: bool = False
    gamma: float = 2.0
    soft_weight: float = 1.0
    bandwidth: float = 1.0

    @classmethod
    def of(cls, task: Task, train: Block, **options: float) -> Self:
        given_KC = train.given[train.given.any(axis=-1)]
        weights_C = np.maximum((~given_KC).sum(axis=0), 1) / np.maximum(given_KC.sum(axis=0), 1)
        return cls(tuple(weights_C.tolist()), task.ordinal, **options)

    @property
    def outputs(self) -> int:
        return 1 if self.ordinal else len(self.positive_weights)

    @property
    def _steps(self) -> int:
        return len(self.positive_weights) - 1

    def probabilities(self, logits_O: jax.Array) -> jax.Array:
        """Of each label. On a scale they add up to 1."""
        if self.ordinal:
            return losses.smoothed(self._steps * jax.nn.sigmoid(logits_O[..., 0]), self._steps + 1, self.bandwidth)
        return jax.nn.sigmoid(logits_O)

    def cell_loss(self, logits_O: jax.Array, given_C: jax.Array) -> jax.Array:
        if self.ordinal:
            rating = losses.normalised(jnp.float32(given_C)) @ jnp.linspace(0, 1, self._steps + 1)
            return jnp.abs(jax.nn.sigmoid(logits_O[..., 0]) - rating)
        return losses.focal_bce(logits_O, given_C, jnp.array(self.positive_weights), self.gamma)

    def __call__(self, logits_NSO: jax.Array, block: Block) -> jax.Array:
        """Each item's loss: the mean over those who labelled it, plus the soft-label term."""
        weights_NS = losses.normalised(jnp.float32(block.given.any(axis=-1)))
        personal_N = (weights_NS * self.cell_loss(logits_NSO, block.given)).sum(axis=-1)
        shares_NC = (weights_NS[..., None] * self.probabilities(logits_NSO)).sum(axis=-2)
        if self.ordinal:
            soft_N = losses.wasserstein(shares_NC, losses.normalised(block.shares)) / self._steps
        else:
            soft_N = losses.soft_bce(jax.scipy.special.logit(jnp.clip(shares_NC, 1e-6, 1 - 1e-6)), block.shares)
        return personal_N + self.soft_weight * soft_N

    def thresholds(self, probabilities_NSC: np.ndarray, given_NSC: np.ndarray) -> np.ndarray:
        """For each label, the one with the fewest wrong cells, and of those the nearest to 0.5. A scale needs none."""
        if self.ordinal:
            return np.zeros(self._steps + 1)
        cells_NS = given_NSC.any(axis=-1)
        wrong = [((probabilities_NSC >= each) != given_NSC)[cells_NS].sum(axis=0) for each in _THRESHOLDS]
        return _THRESHOLDS[np.argmin(wrong, axis=0)]
