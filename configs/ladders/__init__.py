"""Series of model sizes. Each size tunes its own learning rates on dev, and three seeds of the winners are tested."""

TUNED = {"tune.keys": ("sft.learning_rate", "sft_continued.learning_rate", "capo.learning_rate")}
