"""The runs behind docs/findings/results.md. They are cut to fit two CPU cores."""

RECIPE = {
    "methods": ("sft_pooled", "sft", "sft_continued", "sft_shrunk", "capo", "capo_nce"),
    "sft.epochs": 1.0,
    "capo.max_contrasts": 2,
    "tune.keys": ("sft.learning_rate", "sft_continued.learning_rate", "capo.learning_rate"),
    "tune.max_trials": 4,
    # Where the searches start.
    "sft.learning_rate": 3e-4,
    "sft_continued.learning_rate": 1e-4,
    "capo.learning_rate": 3e-5,
    "eval.per_annotator": 20,
    "eval.splits": ("test",),
    "eval.samples": 0,
    "eval.encoder": "",
}
# By NLL, CAPO would choose to do little. So here its rate is high and untuned, and the limit sets its dose.
AT_ONE_COST = {
    "methods": ("sft_matched", "capo"),
    "tune.keys": ("sft.learning_rate", "sft_continued.learning_rate"),
    "capo.learning_rate": 3e-4,
    "capo.max_cost": 0.05,
    "eval.samples": 2,
}
BOTH_WAYS: list[dict] = [{}, AT_ONE_COST]
