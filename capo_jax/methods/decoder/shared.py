"""One model for everyone, with a learnt embedding of each annotator at the end of the prompt."""

import jax.numpy as jnp
import numpy as np

from capo_jax import seeds
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder.speakers import Adapter, Fresh, Voice
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.inputs import Inputs
from capo_jax.models.adapters import CUE_TOKENS, cue, for_annotators
from capo_jax.models.axes import Tree
from capo_jax.steps.step import Value
from capo_jax.steps.store import Context, Store
from capo_jax.storage import Record
from capo_jax.training import meshes
from capo_jax.training.inference import Runner


class FreshEmbeddings(Fresh):
    """They are drawn from each annotator's seed, at the scale of the tokens'."""

    seeds: tuple[int, ...]

    @property
    def embeddings(self) -> int:
        return len(self.seeds)

    def weights(self, context: Context) -> Tree:
        adapter, backbone = super().weights(context), self.model.on(context)
        model = backbone.policy.model
        scale = float(jnp.std((backbone.frozen or adapter["params"])[model.TABLES[0]]["weight"], dtype=jnp.float32))
        streams = map(np.random.default_rng, self.seeds)
        drawn = np.array([[rng.normal(0, scale, (CUE_TOKENS, model.arch.width)) for rng in streams]], np.float32)
        return adapter | {"embeddings": meshes.put_replicated(drawn, backbone.mesh)}


class OneEmbedding(Value):
    """A shared model for one annotator: with embedding number `index` alone, or for a newcomer the mean of all."""

    whole: Adapter
    index: int | None

    @property
    def model(self) -> LanguageModel:
        return self.whole.model

    @property
    def embeddings(self) -> int:
        return 1

    def weights(self, context: Context) -> Tree:
        counts_N = np.array([self.index in (None, index) for index in range(self.whole.embeddings)], np.float32)
        return for_annotators(self.whole.weights(context), counts_N / counts_N.sum())

    def runner(self, context: Context) -> Runner:
        return self.model.on(context).runner(self.weights(context))


class Shared(Trained):
    """It is `pooled`, and each annotation is a target under its own author's cue, as are its contrasts."""

    def voices(self, cell: Inputs, owner: str, split: str = "train") -> tuple[Voice, ...]:
        items = self.owned(cell, split)
        return tuple(Voice(name, items[name], cue(i)) for i, name in enumerate(cell.pool.annotators) if name in items)

    def voices_scored(self, cell: Inputs, owner: str) -> tuple[Voice, ...]:
        return self.voices(cell, owner)

    def check(self, cell: Inputs) -> None:
        super().check(cell)
        if self.prefers and not self.samples(cell, EVERYONE) and not self.examples(cell, EVERYONE).has_pair():
            raise CapoError(
                f"capo.contrast={cell.config.capo.contrast} leaves {self.name} with no preference pair in "
                f"{cell.corpus.name}."
            )

    def initial(self, cell: Inputs, owner: str) -> Adapter:
        if self.start:
            return super().initial(cell, owner)
        seed = cell.config.seed
        own = tuple(seeds.derive(seed, "embedding", name) for name in cell.pool.annotators)
        return FreshEmbeddings(cell.language_model, seeds.derive(seed, "lora", owner), own)

    def speaker(self, cell: Inputs, annotator: str) -> Adapter:
        whole, known = self.step(cell, EVERYONE), cell.pool.annotators
        if annotator == EVERYONE:
            return whole
        return OneEmbedding(whole, known.index(annotator) if annotator in known else None)

    def models(self, cell: Inputs, store: Store) -> Record:
        models = super().models(cell, store)
        models[self.name][EVERYONE]["embeddings"] = list(cell.pool.annotators)
        return models


SHARED = Shared("sft_shared", pooled=True, title="SFT of the same shared model", baselines=("sft", "sft_pooled"))
SHARED_CAPO = Shared(
    "capo_shared", start=SHARED, prefers=True, pooled=True, title="shared CAPO", controls=("sft_shared",)
)
