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
    rates = {"sft.learning_rate": 6e-5, "sft_continued.learning_rate": 2e-5, "capo.learning_rate": 2e-6}
    return [*axis("optimizer.b2", [0.999, 0.95]), {"optimizer.b1": 0.0}, {"optimizer.name": "lion"} | rates]
