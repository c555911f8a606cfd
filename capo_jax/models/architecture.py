"""The sizes and switches of a transformer, whatever its family."""

import dataclasses
from collections.abc import Callable

UNLIMITED = 2**31 - 1  # The window of a global layer.


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: Llama3Scaling | float = 1.0  # A number slows all frequencies alike.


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
    rope: Rope = Rope()
    local_rope: Rope = Rope()  # In Gemma, of the layers with a window.
    windows: tuple[int, ...] = ()  # How many positions each layer sees, its own among them. Empty is all.
    rope_width: int = 0  # In GPT-NeoX, how many of a head's features turn.
    qkv_bias: bool = False
    qk_norm: bool = False
    query_scale: float = 0.0  # Zero is one over the root of the head's width.
    embedding_scale: float = 1.0
    parallel_residual: bool = False  # Whether attention and the MLP read the same input.


def require(config: dict, key: str, supported: object) -> None:
    """Refuses a setting that would silently give other logits. A missing key has the supported value."""
    if config.get(key, supported) != supported:
        raise ValueError(f"{key}={config[key]!r} is not supported, only {supported!r}")


def read_windows(config: dict, size: int | None, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """By `layer_types`. In older files, which lack it, `slides` says by a layer's index whether it has the window."""
    layers, sliding, full = config["num_hidden_layers"], "sliding_attention", "full_attention"
    kinds = config.get("layer_types") or [sliding if size and slides(layer) else full for layer in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {sliding, full}:
        raise ValueError(f"layer_types must give {sliding!r} or {full!r} for each layer")
    if sliding not in kinds:
        return ()
    if not size:
        raise ValueError(f"layer_types has {sliding!r}, but no sliding window is in use")
    return tuple(size if kind == sliding else UNLIMITED for kind in kinds)
