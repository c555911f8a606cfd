"""Series of model sizes. Each size tunes its own learning rates on dev, and three seeds of the winners are tested."""

TUNED = {
    "methods": ("sft", "sft_continued", "sft_shrunk", "sft_matched", "capo", "capo_nce"),
    "tune.keys": ("sft.learning_rate", "sft_continued.learning_rate", "capo.learning_rate"),
    "hardware.devices": "h100",
}
