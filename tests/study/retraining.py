"""Spearman's correlation of `influence` with retraining: `python -m tests.study.retraining LEARNING_RATE SEED...`.

A nano model learns 64 annotations of `demo`, and again without each one, and with each one twice. The other
annotations keep their steps.
"""

import pathlib
import sys
import tempfile

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats

import capo_jax
from capo_jax.data import packing
from capo_jax.data.pipeline import RowStream
from capo_jax.inspection import influence
from capo_jax.inspection.run import Inspection
from capo_jax.methods.decoder.trained import SFT
from capo_jax.training.loop import Hyperparameters
from capo_jax.use.trained import TrainedCell
from tests import support

SETTINGS = {"model.name": "llama-nano", "methods": ("sft",), "data.annotators": ("Ann1",), "data.max_items": 64}


def correlations(folder, learning_rate, seed):
    settings = SETTINGS | {"sft.epochs": 8, "sft.learning_rate": learning_rate, "seed": seed, "wandb.mode": "disabled"}
    capo_jax.run(capo_jax.load_config(support.LEAN, settings), folder)
    trained = TrainedCell(folder)
    setup, inspection = trained.inputs, Inspection(trained, "Ann1", "sft")
    step, context = SFT.step(setup, "Ann1"), trained.context
    backbone, codec, length = trained.backbone, trained.codec, setup.config.batch.row_length
    examples, stream = step.examples.make()[0], step.optimizer.stream(step.rows(context))
    rows, trainer = (
        packing.assign([e.group for e in examples], length),
        backbone.trainer(step.recipe(context, 1), backbone.frozen),
    )
    numbers = RowStream(range(len(rows)), stream.seed, stream.epochs, 1)
    order, dev = [numbers.row(step, 0) for step in range(stream.steps)], setup.corpus.splits["dev"]
    asked = {name: [of(codec, item, *item.by("Ann1")) for item in dev] for name, of in influence.BEHAVIOURS.items()}
    prompts = [codec.prompt(item.inputs).ids for item in dev]

    def behaviours(changed, copies):
        groups = [[examples[i].group for i in row for _ in range(copies if i == changed else 1)] for row in rows]
        laid = [packing.stack([packing.lay_out(own, length, setup.config.capo.max_contrasts)]) for own in groups]
        *_, (state, _) = trainer.steps(
            trainer.start([step.start.weights(context)]),
            (laid[i] for i in order),
            [Hyperparameters(len(order), learning_rate, step.optimizer.warmup)],
        )
        for quantities in asked.values():
            scores = backbone.runner(state.weights).score(
                [packing.ResponseGroup(p, q.responses) for p, q in zip(prompts, quantities, strict=True)]
            )
            pairs = zip(quantities, scores, strict=True)
            yield np.mean(
                [np.dot(q.weights, scipy.special.log_softmax(s) if q.are_rivals else s) for q, s in pairs if s]
            )

    found = {}
    for counterfactual, copies in ("drop", 0), ("upweight", 2):
        real = np.array([list(behaviours(index, copies)) for index in range(len(examples))])
        for name, own in zip(asked, real.T, strict=True):
            estimated = {
                row["item"]: row["change"] for row in inspection.influence(name, counterfactual)["annotations"]
            }
            found.setdefault(counterfactual, {})[name] = scipy.stats.spearmanr(
                [estimated[e.item.id] for e in examples], own
            ).statistic
    return pd.DataFrame(found)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rate, *seeds = sys.argv[1:]
        tables = {seed: correlations(pathlib.Path(scratch, seed), float(rate), int(seed)) for seed in seeds}
    print(pd.concat(tables, axis=1).round(2))
