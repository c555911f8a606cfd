"""A whole run in under a minute, offline, with checkpoints inside each step that trains."""

from ml_collections import ConfigDict

from capo_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "demo"
    config.data.max_items = 96
    config.data.max_prompt_tokens = 64
    config.data.max_response_tokens = 32
    config.model.name = "llama-micro"
    config.batch.row_length = 192
    config.sft.epochs = 2
    config.sft.learning_rate = 1e-2
    config.capo.learning_rate = 1e-3
    config.sft_continued.learning_rate = 0
    config.train.checkpoint_every = 20
    config.eval.max_items = 16
    config.eval.samples = 2
    return config
