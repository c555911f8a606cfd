"""Rotary positions. Shapes: B rows, N heads, T tokens, H head width, h pairs of features that turn."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax.models.architecture import Llama3Scaling, Rope


def rope_settings(config: dict) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`. Older files have `rope_theta` beside `rope_scaling`."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(settings: dict[str, Any], theta: float) -> Rope:
    """`theta` holds unless the settings have their own."""
    theta = float(settings.get("rope_theta", theta))
    match settings.get("rope_type", settings.get("type", "default")):
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, float(settings["factor"]))
        case "llama3":
            return Rope(theta, Llama3Scaling(*(settings[field.name] for field in dataclasses.fields(Llama3Scaling))))
        case other:
            raise ValueError(f"the RoPE type {other!r} is not supported, only 'default', 'linear' and 'llama3'")


def rope_frequencies(rope: Rope, width: int) -> np.ndarray:
    frequencies, scaling = rope.theta ** -(np.arange(0, width, 2) / width), rope.scaling
    if not isinstance(scaling, Llama3Scaling):
        return (frequencies / scaling).astype(np.float32)
    # Llama 3 slows the low frequencies by `factor`, keeps the high ones, and blends between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return (frequencies * (kept + (1 - kept) / scaling.factor)).astype(np.float32)


def rotation(rope: Rope, width: int, positions_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines with which `rotate` turns `width` features."""
    angles_BTh = positions_BT[..., None] * rope_frequencies(rope, width)
    return jnp.cos(angles_BTh), jnp.sin(angles_BTh)


def rotate(x_BNTH: jax.Array, cos_BTh: jax.Array, sin_BTh: jax.Array) -> jax.Array:
    """Feature i pairs with feature i + h, as in Hugging Face's files. Features from 2h on stay as they are."""
    cos, sin, pairs = cos_BTh[:, None], sin_BTh[:, None], cos_BTh.shape[-1]
    first, second, rest = jnp.split(x_BNTH, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(x_BNTH.dtype)
