"""Six settings of CAPO on dev, with one annotator and 128 training items. The defaults were chosen from these.

The rule was fixed before they ran. A setting's gain is its attribution minus that of `sft_continued` at the control's
best learning rate. Of the settings that keep at least half of the largest gain, take the one with the lowest NLL. The
control's best learning rate is the one with the highest attribution.
"""

from ml_collections import ConfigDict

from capo_jax import load_config

SETTINGS = [
    (1e-4, 1.0, "any"),
    (1e-4, 4.0, "any"),
    (3e-4, 1.0, "any"),
    (3e-4, 4.0, "any"),
    (3e-5, 1.0, "any"),
    (1e-4, 1.0, "same_label"),
]


def get_config() -> ConfigDict:
    settings = {"data.annotators": "Ann1", "data.max_items": 128, "sft_continued.learning_rate": 0.0}
    methods = ("sft", "sft_continued", "capo")
    return load_config(
        "varierr", {**settings, "methods": methods, "eval.prompts_per_device": 25, "report.select": "energy_score"}
    )


def get_sweep() -> list[dict]:
    keys = ("capo.learning_rate", "capo.nll_weight", "capo.contrast")
    return [dict(zip(keys, setting, strict=True)) for setting in SETTINGS]
