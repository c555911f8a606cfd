"""The sizes and switches of a transformer, whatever its family."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    max_positions: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    norm_epsilon: float
    tied_head: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    windows: tuple[int, ...] = ()  # How far back each layer sees, where that is limited.
    rope_width: int = 0  # How many of a head's features turn. Zero is all.
    qkv_bias: bool = False
    qk_norm: bool = False
    parallel_residual: bool = False  # Whether attention and the MLP read the same input.


def require(config: dict, key: str, supported: object) -> None:
    """Refuses a setting that would silently give other logits. A missing key has the supported value."""
    if config.get(key, supported) != supported:
        raise ValueError(f"{key}={config[key]!r} is not supported, only {supported!r}")
