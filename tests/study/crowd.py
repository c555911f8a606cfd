"""Writes a synthetic crowd: `python -m tests.study.crowd FILE ANNOTATORS ANNOTATIONS [PER_ITEM]`."""

import json
import sys

from capo_jax import seeds
from capo_jax.data import demo


def write(path, annotators, annotations, per_item=5):
    """Each has the habits of one of `demo`'s four, and some write several times as much as others."""
    rng = seeds.generator("crowd")
    rates = rng.lognormal(0, 0.6, annotators)
    with open(path, "w") as file:
        for index, item in enumerate(demo.generate_items("train", annotations // per_item)):
            split = ("dev", "test", *["train"] * 8)[index % 10]
            for person in rng.choice(annotators, per_item, replace=False, p=rates / rates.sum()).tolist():
                _, label, explanation, *_ = demo.annotate(item.inputs["review"], rng)[person % 4]
                row = {"split": split, "item": item.id, "annotator": f"P{person:04}", "label": label}
                print(json.dumps(row | {"explanation": explanation, "inputs": item.inputs}), file=file)
    return path


if __name__ == "__main__":
    write(sys.argv[1], *map(int, sys.argv[2:]))
