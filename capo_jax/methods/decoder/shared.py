"""One model for everyone, with a learnt embedding of each annotator at the end of the prompt."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.decoder.training_data import Voice
from capo_jax.methods.setup import Setup
from capo_jax.models.adapters import CUE_TOKENS, Policy, cue, for_annotators
from capo_jax.models.axes import Tree
from capo_jax.storage import Record
from capo_jax.training import meshes
from capo_jax.training.inference import Runner


def shares_of(known: Sequence[str], annotator: str) -> np.ndarray:
    """Of each known annotator's embedding in this one's. A newcomer gets their mean."""
    counts_N = np.array([name == annotator for name in known] if annotator in known else [1] * len(known), np.float32)
    return counts_N / counts_N.sum()


class Shared(Trained):
    """It is `pooled`, and each annotation is a target under its own author's cue, as are its contrasts."""

    def policy(self, setup: Setup) -> Policy:
        return dataclasses.replace(setup.backbone.policy, annotators=len(setup.pool.annotators))

    def voices(self, setup: Setup, owner: str, split: str = "train") -> list[Voice]:
        items = crowds.by_annotator(super().voices(setup, EVERYONE, split)[0].items)
        return [Voice(name, items[name], cue(i)) for i, name in enumerate(setup.pool.annotators) if name in items]

    def voices_scored(self, setup: Setup, owner: str) -> list[Voice]:
        return self.voices(setup, owner)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if self.prefers and not self.examples(setup, EVERYONE)[1]["pairs"]:
            raise CapoError(
                f"capo.contrast={setup.config.capo.contrast} leaves {self.name} with no preference pair in "
                f"{setup.corpus.name}."
            )

    def initial(self, setup: Setup, owner: str) -> Tree:
        """Embeddings are drawn by the annotator's name, at the scale of the tokens'."""
        adapter, backbone = super().initial(setup, owner), setup.backbone
        if self.start:
            return adapter
        model = backbone.policy.model
        scale = float(jnp.std((backbone.frozen or adapter["params"])[model.TABLES[0]]["weight"], dtype=jnp.float32))
        streams = (seeds.generator(setup.config.seed, "embedding", name) for name in setup.pool.annotators)
        drawn = np.array([[rng.normal(0, scale, (CUE_TOKENS, model.arch.width)) for rng in streams]], np.float32)
        return adapter | {"embeddings": meshes.put_replicated(drawn, backbone.mesh)}

    def weights(self, setup: Setup, annotator: str) -> Tree:
        """For one annotator, with their embedding alone."""
        read = functools.partial(super().weights, setup, EVERYONE)
        if annotator == EVERYONE:
            return read()
        whole = setup.remembered((self, "weights"), read) if setup.config.lora.rank else read()
        return for_annotators(whole, shares_of(setup.pool.annotators, annotator))

    def runner(self, setup: Setup, annotator: str) -> Runner:
        return setup.backbone.runner(self.weights(setup, annotator))

    def models(self, setup: Setup) -> Record:
        models = super().models(setup)
        models[self.name][EVERYONE]["embeddings"] = list(setup.pool.annotators)
        return models


SHARED = Shared("sft_shared", pooled=True, title="SFT of the same shared model", baselines=("sft", "sft_pooled"))
SHARED_CAPO = Shared(
    "capo_shared", start=SHARED, prefers=True, pooled=True, title="shared CAPO", controls=("sft_shared",)
)
