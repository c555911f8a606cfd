"""The study in docs/findings/results.md: what CAPO does that a lower temperature does not, and how size changes that.

This was fixed before any test figure of the study was read.

- The primary comparison is `attribution`, capo minus sft_matched, over all annotators on VariErrNLI's test items:
  at each size, and its slope on log size.
- Then come `energy_score` and `identification`, which caricature cannot win. A gain in attribution counts as better
  imitation only if one of them gains too.
- All else is exploratory.

The settings were chosen on dev. To have each size choose its own, start from `scale_pythia`.
"""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config

AS_STUDIED = {"sft.init": "base", "adapt.epochs": 2.0, "model.chat_template": False}  # As in the committed results.
LARGE_RATES = {"sft.learning_rate": 2e-4}
SMALL: list[dict] = [
    {"model.name": "EleutherAI/pythia-14m", "sft_continued.learning_rate": 3e-5, "capo.learning_rate": 1e-5},
    {"model.name": "EleutherAI/pythia-31m"},
    {"model.name": "EleutherAI/pythia-70m"},
]
CURVES = {"eval.temperatures": (0.7, 0.85), "eval.curves": ("sft_continued", "capo")}


def get_config() -> ConfigDict:
    settings = {
        "model.name": "EleutherAI/pythia-31m",
        "model.dtype": "float32",
        "methods": ("majority", "sft", "sft_continued", "sft_matched", "sft_extrapolated", "capo"),
        "sft_continued.learning_rate": 1e-4,
        "capo.loss": "softmax",
        "eval.splits": ("test",),
    }
    return load_config("varierr", AS_STUDIED | settings)


def get_sweep() -> list[dict]:
    small = grid(SMALL, [CURVES])
    large = [
        {"model.name": "EleutherAI/pythia-160m", **LARGE_RATES, **CURVES},
        {"model.name": "EleutherAI/pythia-410m", **LARGE_RATES},
    ]
    return [*small, *large, *grid(axis("seed", [1, 2]), small), *grid(SMALL, [{"data.source": "paraphrase"}])]
