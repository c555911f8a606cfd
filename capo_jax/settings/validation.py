"""Refuses an impossible config before any data or model is loaded."""

import math
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict

from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.metrics.soft_labels import DISTANCES
from capo_jax.settings import registry
from capo_jax.settings.config import ADDED, DEFAULTS, Key, flatten
from capo_jax.training.step import SCHEDULES

# The keys that can be tuned, each with the factor between two neighbouring candidates.
_TUNABLE = {
    **{f"{name}.learning_rate": 10**0.5 for name in ("sft", "sft_continued", "capo", "adapt")},
    **dict.fromkeys(("capo.beta", "capo.nll_weight", "optimizer.weight_decay", "optimizer.clip_norm"), 10**0.5),
    "capo_nce.nll_weight": 10**0.5,
    **dict.fromkeys(("sft.epochs", "capo.epochs", "simpo.margin"), 2.0),
}
_CHOICES: dict[str, Collection[str]] = {
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.attention": ("auto", "xla", "fused"),
    "sft.init": ("base", "pooled"),
    "data.order": ("label_first", "explanation_first"),
    "capo.reference": ("sft", "pooled", "none"),
    "capo.contrast_source": ("people", "samples", "both"),
    "train.keep": ("last", "best"),
    "few_shot.selection": ("random", "nearest"),
    "soft_bce.shares": ("votes", "intensity"),
    "edo.sign": ("keep", "suppress", "auto"),
    "edo.calibration": DISTANCES,
    "optimizer.schedule": SCHEDULES,
    "eval.splits": ("dev", "test"),
    "wandb.mode": ("offline", "online", "disabled"),
}
# All other numbers must be above zero.
_MAY_BE_ZERO = {
    *("seed", "data.max_items", "data.folds", "data.fold", "data.split_seed", "lora.rank", "eval.max_items"),
    *(
        "mesh.data",
        "mesh.fsdp",
        "batch.microbatches",
        "batch.adapters",
        "train.checkpoint_every",
        "encoder.learning_rate",
        "classifier.weight_decay",
    ),
    *("passport.gamma", "passport.soft_weight", "edo.coefficient", "edo.l2", "sft.epochs"),
    *("hardware.cpus", "hardware.memory_gib", "data.min_annotations", "data.per_annotator", "eval.per_annotator"),
    *("adapt.annotations", "adapt.learning_rate", "fairness.weight", "capo.max_cost", "eval.samples"),
    *("capo_nce.nll_weight", "simpo.margin", "optimizer.b1", "optimizer.b2"),
    *("capo.nll_weight", "capo.tolerance", "sft_continued.learning_rate", "optimizer.warmup", "optimizer.weight_decay"),
}
_AT_LEAST = {"encoder.max_tokens": 3}  # Two are the encoder's own.
_AT_MOST: dict[str, float] = {"data.train_fraction": 1, "optimizer.warmup": 1, "edo.members": 10, "seed": 2**31 - 1}
_AT_MOST |= {"token_dpo.decay": 1, "optimizer.b1": 0.999999, "optimizer.b2": 0.999999}


def tunable() -> dict[str, float]:
    return _TUNABLE | {key: 10**0.5 for key, own in ADDED.items() if type(own.default) is float}


def choices_of_keys() -> dict[str, Collection[str]]:
    return _CHOICES | registry.choices() | {"tune.keys": tunable()}


def validate(config: ConfigDict, methods: Collection[str]) -> None:
    choices = choices_of_keys() | {"methods": methods}
    for key, value in flatten(config).items():
        if key in ADDED:
            _check_added(key, value, ADDED[key])
            continue
        if key in choices:
            _check_choice(key, value, choices[key])
        for number in (each for each in (value if isinstance(value, tuple) else [value]) if type(each) in (int, float)):
            _check_number(key, number)
        if isinstance(value, tuple) and len(set(value)) < len(value):
            raise CapoError(f"{key} names something twice: {', '.join(map(str, value))}.")

    if config.report.select:
        _check_choice("report.select", config.report.select, choices["eval.metrics"])

    _check_choice("tune.metric", config.tune.metric, choices["eval.metrics"])
    if "attribution" in config.tune.metric:
        raise CapoError(f"tune.metric cannot be {config.tune.metric}, which would choose the worst caricature.")
    if config.tune.annotators and config.tune.metric != "nll":
        raise CapoError("tune.annotators needs tune.metric=nll, since other metrics are scored over all annotators.")
    for key in (key for key in config.tune["keys"] if not config[key] and key != "sft_continued.learning_rate"):
        raise CapoError(f"tune.keys names {key}, which is 0. Give it a value above 0 for the search to start from.")
    if config.eval.temperatures and not config.eval.samples:
        raise CapoError("eval.temperatures needs text, so eval.samples must be above 0.")
    if config.fairness.weight and not config.fairness.swaps:
        raise CapoError("fairness.weight is set, so fairness.swaps must name a file of terms to swap.")
    if config.fairness.weight and config.data.order != "label_first":
        raise CapoError("fairness.weight acts on a label that follows the prompt, so data.order must be label_first.")
    if config.adapt.annotations and not config.data.annotators:
        raise CapoError("adapt.annotations is set, so data.annotators must name the newcomers.")

    data = config.data
    ReadOptions.of(data)
    if data.folds in (1, 2):
        raise CapoError(
            f"data.folds is {data.folds}. Train, dev and test need at least 3, and 0 keeps the given splits."
        )
    if data.fold >= max(data.folds, 1):
        raise CapoError(f"data.fold is {data.fold}, but data.folds is {data.folds}. Folds count from 0.")
    if data.max_prompt_tokens + 2 * data.max_response_tokens > config.batch.row_length:
        raise CapoError(
            f"batch.row_length is {config.batch.row_length}, but a row must hold a prompt and two responses: "
            f"data.max_prompt_tokens + 2 * data.max_response_tokens = "
            f"{data.max_prompt_tokens + 2 * data.max_response_tokens}. Lower those, or raise batch.row_length."
        )


def _check_choice(key: str, value: str | tuple[str, ...], choices: Collection[str]) -> None:
    if not value and DEFAULTS[key]:
        raise CapoError(f"{key} is empty. Choose from: {', '.join(choices)}.")
    for choice in value if isinstance(value, tuple) else [value]:
        if choice not in choices:
            raise unknown(f"value of {key}", choice, choices)


def _check_added(key: str, value: Any, own: Key) -> None:
    if own.choices and value not in own.choices:
        raise unknown(f"value of {key}", str(value), list(map(str, own.choices)))
    if type(value) in (int, float) and not (math.isfinite(value) and own.at_least <= value <= own.at_most):
        raise CapoError(f"{key} must be a finite number from {own.at_least} to {own.at_most}, not {value}.")


def _check_number(key: str, value: float) -> None:
    if not math.isfinite(value) or value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
        raise CapoError(f"{key} must be {'0 or more' if key in _MAY_BE_ZERO else 'above 0'}, not {value}.")
    if value < _AT_LEAST.get(key, 0):
        raise CapoError(f"{key} must be at least {_AT_LEAST[key]}, not {value}.")
    if value > _AT_MOST.get(key, math.inf):
        raise CapoError(f"{key} must be at most {_AT_MOST[key]}, not {value}.")
