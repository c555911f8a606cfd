"""Three sizes of Llama, tuned and trained from scratch on the synthetic corpus. Nothing is downloaded."""

from ml_collections import ConfigDict

from capo_jax import axis, default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.methods = ("majority", "sft", "sft_continued", "sft_matched", "capo")
    config.data.source = "demo"
    config.data.max_items = 200
    config.data.max_prompt_tokens = 64
    config.data.max_response_tokens = 32
    config.model.name = "llama-tiny"
    config.lora.rank = 0
    config.batch.row_length = 192
    config.sft.epochs = 1
    config.tune.keys = ("sft.learning_rate",)
    config.tune.max_trials = 5
    config.eval.splits = ("test",)
    config.sft.learning_rate = 4e-3
    config.capo.learning_rate = 1e-4
    config.train.checkpoint_every = 1000
    config.train.eval_every = 100
    return config


def get_sweep() -> list[dict]:
    return axis("model.name", ["llama-nano", "llama-micro", "llama-tiny"])
