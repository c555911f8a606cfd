"""Model sizes that are built at random, each in the form of a Hugging Face config.json."""

from typing import Any


def _llama(
    layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, vocabulary: int, tied: bool = False, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        **more,
    }


def _gpt_neo(layers: int, width: int, heads: int, vocabulary: int = 50257, window: int = 256) -> dict[str, Any]:
    return {
        "model_type": "gpt_neo",
        "num_layers": layers,
        "hidden_size": width,
        "num_heads": heads,
        "vocab_size": vocabulary,
        "attention_types": [[["global", "local"], layers // 2]],
        "window_size": window,
        "max_position_embeddings": 2048,
    }


def _pythia(layers: int, width: int, heads: int, vocabulary: int = 50304) -> dict[str, Any]:
    return {
        "model_type": "gpt_neox",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
    }


def _gemma3(layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    own = {"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 1024, "rms_norm_eps": 1e-6}
    return _llama(layers, width, mlp_width, heads, kv_heads, 262208, tied=True) | own | more


_SMALL_GEMMA3 = {"vocab_size": 262144, "sliding_window": 512}
_QWEN2: dict[str, Any] = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-6}
_QWEN3: dict[str, Any] = _QWEN2 | {"model_type": "qwen3", "head_dim": 128}

PRESETS = {
    # Small enough to train from scratch on a CPU.
    "llama-nano": _llama(2, 32, 96, 2, 1, 512),
    "llama-micro": _llama(2, 64, 192, 4, 2, 512),
    "llama-tiny": _llama(3, 96, 256, 4, 2, 512),
    "llama-3m": _llama(4, 192, 512, 6, 2, 4096),
    "llama-10m": _llama(6, 320, 896, 5, 5, 4096),
    "llama-30m": _llama(8, 512, 1536, 8, 4, 4096),
    "gpt-neo-nano": _gpt_neo(2, 32, 2, 512, window=16),
    "gpt-neo-tiny": _gpt_neo(4, 96, 4, 512, window=32),
    # The shapes of published models, for planning and benchmarks.
    "llama-135m": _llama(30, 576, 1536, 9, 3, 49152, tied=True),  # SmolLM2
    "llama-360m": _llama(32, 960, 2560, 15, 5, 49152, tied=True),
    "llama-1.7b": _llama(24, 2048, 8192, 32, 32, 49152, tied=True),
    "llama-1b": _llama(16, 2048, 8192, 32, 8, 128256, tied=True, rope_theta=500_000),  # Llama 3.2
    "llama-3b": _llama(28, 3072, 8192, 24, 8, 128256, tied=True, rope_theta=500_000),
    "llama-7b": _llama(32, 4096, 11008, 32, 32, 32000),  # Llama 2
    "llama-8b": _llama(32, 4096, 14336, 32, 8, 128256, rope_theta=500_000),  # Llama 3.1
    "llama-70b": _llama(80, 8192, 28672, 64, 8, 128256, rope_theta=500_000),
    "gpt-neo-125m": _gpt_neo(12, 768, 12),
    "gpt-neo-1.3b": _gpt_neo(24, 2048, 16),
    "gpt-neo-2.7b": _gpt_neo(32, 2560, 20),
    "pythia-14m": _pythia(6, 128, 4),
    "pythia-31m": _pythia(6, 256, 8),
    "pythia-70m": _pythia(6, 512, 8),
    "pythia-160m": _pythia(12, 768, 12),
    "pythia-410m": _pythia(24, 1024, 16),
    "pythia-1b": _pythia(16, 2048, 8),
    "pythia-1.4b": _pythia(24, 2048, 16),
    "pythia-2.8b": _pythia(32, 2560, 32),
    "pythia-6.9b": _pythia(32, 4096, 32, 50432),
    "pythia-12b": _pythia(36, 5120, 40, 50688),
    "qwen2.5-0.5b": _llama(24, 896, 4864, 14, 2, 151936, tied=True, **_QWEN2),
    "qwen2.5-1.5b": _llama(28, 1536, 8960, 12, 2, 151936, tied=True, **_QWEN2),
    "qwen2.5-3b": _llama(36, 2048, 11008, 16, 2, 151936, tied=True, **_QWEN2),
    "qwen2.5-7b": _llama(28, 3584, 18944, 28, 4, 152064, **_QWEN2),
    "qwen2.5-14b": _llama(48, 5120, 13824, 40, 8, 152064, **_QWEN2),
    "qwen3-0.6b": _llama(28, 1024, 3072, 16, 8, 151936, tied=True, **_QWEN3),
    "qwen3-8b": _llama(36, 4096, 12288, 32, 8, 151936, **_QWEN3),
    "mistral-7b": _llama(32, 4096, 14336, 32, 8, 32000, model_type="mistral", sliding_window=4096),
    "gemma-3-270m": _gemma3(18, 640, 2048, 4, 1, **_SMALL_GEMMA3),
    "gemma-3-1b": _gemma3(26, 1152, 6912, 4, 1, **_SMALL_GEMMA3),
    "gemma-3-4b": _gemma3(34, 2560, 10240, 8, 4),
    "gemma-3-12b": _gemma3(48, 3840, 15360, 16, 8),
    "gemma-3-27b": _gemma3(62, 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168),
}

# The preset with a published model's shape. A plan or a dry run uses it when the hub refuses the model.
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-135m",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama-360m",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "llama-1.7b",
    "meta-llama/Llama-3.2-1B": "llama-1b",
    "meta-llama/Llama-3.2-3B": "llama-3b",
    "meta-llama/Llama-2-7b-hf": "llama-7b",
    "meta-llama/Llama-3.1-8B": "llama-8b",
    "meta-llama/Llama-3.1-70B": "llama-70b",
    "EleutherAI/gpt-neo-125m": "gpt-neo-125m",
    "EleutherAI/gpt-neo-1.3B": "gpt-neo-1.3b",
    "EleutherAI/gpt-neo-2.7B": "gpt-neo-2.7b",
    **{f"EleutherAI/{name}": name for name in PRESETS if name.startswith("pythia")},
    **{f"Qwen/Q{name[1:-1]}B": name for name in PRESETS if name.startswith("qwen")},
    "mistralai/Mistral-7B-v0.1": "mistral-7b",
    "google/gemma-3-270m": "gemma-3-270m",
    **{f"google/gemma-3-{size}-pt": f"gemma-3-{size}" for size in ("1b", "4b", "12b", "27b")},
}

# Pretraining series, by a pattern of the hub name. A slope is fitted only within one.
FAMILIES = {
    r"EleutherAI/gpt-neo-.*": "GPT-Neo",
    r"EleutherAI/pythia-[\d.]+[mb]": "Pythia",
    r"google/gemma-3-(270m|\d+b-pt)": "Gemma 3",
    r"meta-llama/Llama-2-\d+b-hf": "Llama 2",
    r"meta-llama/Llama-3\.1-\d+B": "Llama 3.1",
    r"meta-llama/Llama-3\.2-\d+B": "Llama 3.2",
}
