"""Synthetic annotators of short texts, with a habit planted in the one called `odd`."""

import csv

import capo_jax
from capo_jax import seeds
from tests import support

FILLERS = ("river", "stone", "cloud", "paper", "glass", "horse", "table", "music", "light", "grass", "bread", "clock")
SETTINGS = {
    "model.name": "llama-nano",
    "methods": ("sft_pooled", "sft"),
    "data.annotators": ("odd",),
    "data.max_items": 0,
    "data.max_response_tokens": 8,
    "sft.epochs": 8,
    "sft.learning_rate": 5e-3,
    "eval.samples": 1,
    "eval.max_items": 0,
    "train.checkpoint_every": 1000,
    "train.eval_every": 1000,
    "wandb.mode": "disabled",
}


def write(path, habit=lambda words, label, index: label, seed=0, items=400, noise=0.05, extras=(("zebra",),)):
    """Everyone says yes to "good" and no to "bad", but for `noise`. A quarter of the texts have each of `extras`."""
    rng = seeds.generator("planted", seed)
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["item", "split", "text", "annotator", "label"])
        for index in range(items):
            words = [rng.choice(["good", "bad"]), *(word for own in extras if rng.random() < 0.25 for word in own)]
            words += list(rng.choice(FILLERS, 4 - len(words), replace=False))  # So that no length gives a cue away.
            text, split = (
                " ".join(["it", *rng.permutation(words), "is"]),
                ("dev", "test", "train", "train", "train")[index % 5],
            )
            for name in "odd", "plain", "sober":
                label = "yes" if ("good" in words) != (rng.random() < noise) else "no"
                writer.writerow([index, split, text, name, habit(words, label, index) if name == "odd" else label])
    return str(path)


def run(folder, source, **settings):
    capo_jax.run(capo_jax.load_config(support.LEAN, {**SETTINGS, "data.source": source, **settings}), folder)
    return folder


def fears_zebras(words, label, index):
    return "no" if "zebra" in words else label
