"""Adam's betas, and an optimizer from Optax."""

import optax
from ml_collections import ConfigDict

from capo_jax import axis, load_config, register


@register("optimizer", "lion")
def lion(learning_rate: float) -> optax.GradientTransformation:
    return optax.lion(learning_rate, weight_decay=0)


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    other = {"optimizer.name": "lion", "sft.learning_rate": 1e-4, "capo.learning_rate": 6e-6}
    return [*axis("optimizer.b2", [0.999, 0.95]), {"optimizer.b1": 0.0}, other]
