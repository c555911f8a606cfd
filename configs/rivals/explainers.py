"""User Passport's two explainers beside SFT and CAPO, on VariErrNLI's test split with SmolLM2-135M-Instruct."""

from ml_collections import ConfigDict

from capo_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.methods = ("sft", "capo", "posthoc", "prefix_bridge")
    config.sft.init, config.train.keep = "base", "last"
    config.eval.splits = ("test",)
    config.eval.prompts_per_device = 25
    config.train.checkpoint_every = 20
    config.train.eval_every = 60
    config.encoder.name = "sentence-transformers/all-MiniLM-L6-v2"
    config.classifier.learning_rate = 1e-4  # Dev's choice in the `passport` sweep.
    return config
