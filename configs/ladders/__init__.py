"""Series of model sizes. Each size tunes its own learning rates on dev, and three seeds of the winners are tested."""

from capo_jax import axis

TUNED = {
    "methods": ("sft", "sft_continued", "sft_shrunk", "sft_matched", "capo", "capo_nce"),
    "tune.keys": ("sft.learning_rate", "sft_continued.learning_rate", "capo.learning_rate"),
    "hardware.devices": "h100",
}


def pythias(*sizes: str) -> list[dict]:
    return axis("model.name", [f"EleutherAI/pythia-{size}" for size in sizes])
