"""What CAPO adds to SFT on VariErrNLI with the default settings, on three small models.

The primary comparison is `attribution`, capo minus sft_continued, over all annotators on test, with `nll` as its cost.
No baseline at equal cost runs, so this cannot tell CAPO from a lower temperature. `pythia` can.
"""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    config = load_config("varierr")
    config.methods = ("majority", "retrieval", "few_shot", "sft", "sft_continued", "capo")
    config.eval.splits = ("test",)
    config.eval.prompts_per_device = 25
    config.train.checkpoint_every = 20
    config.train.eval_every = 60
    config.report.select = "energy_score"
    return config


def get_sweep() -> list[dict]:
    names = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-360M-Instruct"]
    return axis("model.name", names)
