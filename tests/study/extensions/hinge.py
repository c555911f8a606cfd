"""A user's file, with a function of three kinds."""

import jax.numpy as jnp

import capo_jax

MARGIN = 1.0


@capo_jax.register("loss", "hinge")
def hinge(target, contrast, valid, beta):
    shortfall = jnp.maximum(0, MARGIN - beta * (target.reward - contrast.reward))
    return jnp.where(valid, shortfall, 0).sum(axis=-1) / jnp.maximum(valid.sum(axis=-1), 1)


@capo_jax.register("contrast", "longer")
def longer(target, other):
    return len(other.explanation) > len(target.explanation)


@capo_jax.register("metric", "length_gap", better="lower")
def length_gap(text, own):
    return min(abs(len(text) - len(each)) for each in own)


def get_config():
    settings = {"capo.loss": "hinge", "capo.contrast": "longer", "eval.metrics": ("length_gap",)}
    return capo_jax.load_config("smoke", settings)
