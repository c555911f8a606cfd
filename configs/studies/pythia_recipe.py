"""The search for the Pythia study's recipe: Pythia-31m on VariErrNLI, with all four annotators, on dev alone.

The rule was written before any of it ran.

1. SFT takes the start and learning rate with the lowest dev NLL. Both starts train for the same number of FLOPs.
2. The control takes the learning rate with the lowest dev NLL.
3. CAPO is chosen from the settings that beat both `sft_matched` and `sft_extrapolated` in `energy_score` or in
   `identification`, with 95% intervals that exclude zero. If there is none, it is chosen from those that are not
   detectably worse than `sft_matched` in `energy_score`, and failing that from all. Of these it takes the one with the
   largest gain in `attribution` over `sft_matched`, so that the primary comparison sees CAPO at its best.
"""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config

STARTS = [{"sft.init": "base", "sft.epochs": 2.0}, {"sft.init": "pooled", "sft.epochs": 1.0}]
PREFERENCES = [
    {},
    {"capo.contrast": "same_label"},
    {"capo.loss": "softmax"},
    {"capo.beta": 0.5},
    {"capo.learning_rate": 1e-5},
    {"capo.learning_rate": 1e-4, "capo.nll_weight": 4.0},
    {"capo.learning_rate": 1e-4, "capo.nll_weight": 4.0, "capo.contrast": "same_label"},
    {"capo.learning_rate": 1e-4, "capo.nll_weight": 16.0},
    STARTS[1],  # Only reported. The starts tie in the first step, and which wins differs between runs.
]


def get_config() -> ConfigDict:
    settings = {"model.name": "EleutherAI/pythia-31m", "model.dtype": "float32", "train.keep": "best"}
    return load_config("varierr", settings | {"eval.encoder": "", "report.select": "energy_score"})


def get_sweep() -> list[dict]:
    starts = grid([{"methods": ("sft",)}], axis("sft.learning_rate", [5e-4, 1.5e-3, 2e-4]), STARTS)
    controls = grid([{"methods": ("sft_continued",)}], axis("sft_continued.learning_rate", [3e-5, 1e-4]))
    compared = {"methods": ("sft_matched", "sft_extrapolated", "capo"), "sft_continued.learning_rate": 1e-4}
    return starts + controls + grid([compared], PREFERENCES)
