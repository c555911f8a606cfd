"""SFT, and the methods that continue from it."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar

from ml_collections import ConfigDict

from capo_jax import seeds, storage
from capo_jax.console import listed
from capo_jax.data.contrasts import shuffle_authors
from capo_jax.data.corpus import Corpus, Item
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.adapter_runs import Optimizer
from capo_jax.methods.decoder.decoding import Decoding
from capo_jax.methods.decoder.examples import Examples
from capo_jax.methods.decoder.reference import Reference
from capo_jax.methods.decoder.samples import Samples
from capo_jax.methods.decoder.speakers import Adapter, Fresh, Voice
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.inputs import Inputs, Items, by_owner, once_a_cell, once_for_the_data
from capo_jax.models.adapters import cue
from capo_jax.settings import registry
from capo_jax.steps.store import CURVE_FILE, Store
from capo_jax.storage import Record
from capo_jax.training.comparisons import fields_read
from capo_jax.training.losses import LOSSES
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Loss

_RISE = 0.01  # Nats a token. A smaller rise of dev NLL is noise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained(Decoding):
    """A subclass can train on other `items`, or with another `objective`, `reference` or `schedule`.

    Attributes:
        start: The method whose weights it continues from. It then sees CAPO's batches, on CAPO's schedule.
        prefers: Has the preference term.
        control: What it would be without that term. It gets as many trials, and `capo.max_cost` is counted from it.
        pooled: One model for everyone's annotations.
        shuffled: Authors are shuffled within each item.
    """

    start: "Trained | None" = None
    prefers: bool = False
    control: "Trained | None" = None
    pooled: bool = False
    shuffled: bool = False
    patience: ClassVar[int] = 0

    def corpus(self, cell: Inputs) -> Corpus:
        return cell.pool if self.pooled else cell.corpus

    def items(self, cell: Inputs) -> Iterable[Item]:
        items = self.corpus(cell).splits["train"]
        return shuffle_authors(items, cell.config.seed) if self.shuffled else items

    def objective(self, config: ConfigDict) -> Loss:
        capo = config.capo
        return preference(config, capo.loss, capo.beta, capo.nll_weight) if self.prefers else Objective()

    def reference(self, config: ConfigDict) -> str:
        """As `capo.reference`, where "sft" is whichever model it starts from."""
        return config.capo.reference

    def schedule(self, config: ConfigDict) -> Record:
        phase = config.capo if self.start else config.sft
        own = config.sft_continued.learning_rate if self.start and not self.prefers else 0
        return {"learning_rate": own or phase.learning_rate, "epochs": phase.epochs}

    def source(self, config: ConfigDict) -> "Trained | None":
        """The method whose weights it begins with, unless they are fresh."""
        return self.start or (POOLED if config.sft.init == "pooled" and not self.pooled else None)

    def initial(self, cell: Inputs, owner: str) -> Adapter:
        if source := self.source(cell.config):
            return source.speaker(cell, owner)
        return Fresh(cell.language_model, seeds.derive(cell.config.seed, "lora", owner))

    def voices(self, cell: Inputs, owner: str, split: str = "train") -> tuple[Voice, ...]:
        has_embedding = bool(self.initial(cell, owner).embeddings)
        return (Voice(owner, self.owned(cell, split).get(owner, Items()), cue() if has_embedding else ()),)

    def voices_scored(self, cell: Inputs, owner: str) -> tuple[Voice, ...]:
        """By the reference pass. All methods with one `start` share it, whichever items they train on."""
        return SFT.voices(cell, owner)

    @once_for_the_data
    def owned(self, cell: Inputs, split: str) -> dict[str, Items]:
        if split == "train":
            return by_owner(list(self.items(cell.seen_by(self.name))))
        return by_owner(cell.scored(self.corpus(cell), split))

    @once_a_cell
    def step(self, cell: Inputs, owner: str) -> Train:
        config, start = cell.config_of(self.name), self.initial(cell, owner)
        control = self.control or self.start if config.capo.max_cost and self.prefers else None
        reference = self._reference_pass(cell, owner) if self.prefers else None
        order = seeds.derive(config.seed, "capo" if self.start else "sft", owner)
        return Train(
            self.name,
            owner,
            start,
            self.examples(cell, owner),
            self._fair_objective(cell),
            Optimizer.of(config, **self.schedule(config), seed=order),
            dev=Examples(cell.language_model, self.voices(cell, owner, "dev"), config.batch.row_length),
            prefers=self.prefers,
            keeps_equal=bool(reference) and self.reference(config) == "pooled",
            reference=reference,
            best_of_every=config.train.eval_every if config.train.keep == "best" and not self.start else 0,
            patience=self.patience,
            control=control.step(cell, owner) if control else None,
            max_cost=config.capo.max_cost if control else 0.0,
        )

    def examples(self, cell: Inputs, owner: str) -> Examples:
        config, policy = cell.config, cell.contrast_policy if self.start else None
        swaps = cell.swaps if config.fairness.weight else None
        voices, samples = self.voices(cell, owner), self.samples(cell, owner)
        return Examples(cell.language_model, voices, config.batch.row_length, policy, swaps, samples)

    def samples(self, cell: Inputs, owner: str) -> Samples | None:
        """A control has them too, since they decide which targets share a step."""
        if not self.start or (capo := cell.config.capo).contrast_source == "people":
            return None
        voices = self.voices_scored(cell, owner)
        return Samples("samples", owner, self.initial(cell, owner), voices, capo.samples, cell.config.seed)

    def _reference_pass(self, cell: Inputs, owner: str) -> Reference | None:
        objective, kind = self._fair_objective(cell), self.reference(cell.config_of(self.name))
        read = {"reference"}
        if isinstance(objective, Objective) and objective.loss:
            read = fields_read(objective.loss, cell.config.capo.max_contrasts, cell.config.data.max_response_tokens)
        if kind == "none" or not read & {"reference", "token_reference"}:
            return None
        title = "pooled_reference" if kind == "pooled" else "reference"
        speaker = POOLED.speaker(cell, owner) if kind == "pooled" else self.initial(cell, owner)
        voices, samples = self.voices_scored(cell, owner), self.samples(cell, owner)
        return Reference(title, owner, speaker, voices, samples, "token_reference" in read)

    def speaker(self, cell: Inputs, annotator: str) -> Adapter:
        return self.step(cell, EVERYONE if self.pooled else annotator)

    def steps(self, cell: Inputs) -> list[Train]:
        return [self.step(cell, owner) for owner in ((EVERYONE,) if self.pooled else self.targets(cell))]

    def training(self, cell: Inputs) -> list[Train]:
        """The method that it goes on from serves all whom it can, as if the cell named it."""
        source = self.source(cell.config)
        return [*(source.training(cell) if source else ()), *self.steps(cell)]

    @once_for_the_data
    def skipped(self, cell: Inputs) -> dict[str, list[str]]:
        least, contrast, found = cell.config.data.min_annotations, cell.config.capo.contrast, dict[str, list[str]]()
        for name in () if self.pooled else cell.annotators:
            written = sum(len(item.by(name)) for item in self.owned(cell, "train").get(name, ()))
            if written == cell.config.data.per_annotator > 0:  # So that every amount of data has the same people.
                written = cell.whole_corpus.annotations_written[name]
            if written < max(least, 1):
                found.setdefault(f"fewer annotations than data.min_annotations={least}", []).append(name)
            elif self.prefers and not self.samples(cell, name) and not self.examples(cell, name).has_pair():
                found.setdefault(f"no preference pair under capo.contrast={contrast}", []).append(name)
        return found

    def check(self, cell: Inputs) -> None:
        if source := self.source(cell.config):
            source.check(cell)
        if self.prefers and self.reference(cell.config) == "pooled":
            POOLED.check(cell)
        if not self.corpus(cell).annotators:
            raise CapoError(f"{self.name} has nobody to learn from, since data.annotators makes everyone a newcomer.")
        if not self.targets(cell):
            lacking = ", and ".join(f"{listed(names)} with {lack}" for lack, names in self.skipped(cell).items())
            cuts = [key for key in ("max_items", "train_fraction") if cell.config.data[key] not in (0, 1)]
            within = "".join(f", after data.{key}={cell.config.data[key]}," for key in cuts[:1])
            raise CapoError(
                f"{self.name} can serve nobody: {cell.corpus.name}{within} leaves {lacking}. Change that setting."
            )
        if self.prefers and cell.config.capo.max_cost and not cell.held_out("dev"):
            raise CapoError(f"capo.max_cost needs dev items, and {cell.corpus.name} has none. Set data.folds=10.")

    def record(self, cell: Inputs, store: Store) -> Record:
        return super().record(cell, store) | {"models": self.models(cell, store)}

    def models(self, cell: Inputs, store: Store) -> Record:
        """By method and annotator, with those that it continues from. FLOPs include theirs."""
        source, steps, own = self.source(cell.config), self.steps(cell), {}
        earlier = source.models(cell, store) if source else {}
        for step in steps:
            done = store[step]
            model = own[step.owner] = done.files | {name: done.record[name] for name in ("flops", "counts")}
            model |= {"embeddings": [step.owner]} if step.embeddings else {}
            if source and source.pooled:  # Each has a share, so that a sum over annotators counts it once.
                model["flops"] += earlier[source.name][EVERYONE]["flops"] // len(steps)
            elif source:
                model["flops"] += earlier[source.name][step.owner]["flops"]
            model["flops"] += store[step.reference].record["flops"] if step.reference else 0
        return earlier | {self.name: own}

    def warnings(self, cell: Inputs, store: Store) -> Iterator[str]:
        if self.start:
            yield from self.start.warnings(cell, store)
        elif cell.config.train.keep == "last":
            curves = {step.owner: storage.read_records(store[step].path(CURVE_FILE)) for step in self.steps(cell)}
            nlls = {name: [point["dev_nll"] for point in own if "dev_nll" in point] for name, own in curves.items()}
            if rises := {name: own[-1] - min(own) for name, own in nlls.items() if own and own[-1] - min(own) > _RISE}:
                yield (
                    f"Dev NLL rose during {self.name} for {listed(list(rises))}, by up to {max(rises.values()):.3f}. "
                    "A control that overfits flatters CAPO: set train.keep=best, or lower sft.epochs."
                )

    @once_a_cell
    def _fair_objective(self, cell: Inputs) -> Loss:
        objective, weight = self.objective(cell.config_of(self.name)), cell.config.fairness.weight
        if weight and isinstance(objective, Objective):
            return dataclasses.replace(objective, labels=len(cell.corpus.task.labels), fairness_weight=weight)
        return objective


class Pooled(Trained):
    def corpus(self, cell: Inputs) -> Corpus:
        return cell.regulars


class NoiseContrastive(Trained):
    """The person against the crowd. Unlike CAPO's, its optimum is the person's own distribution."""

    def objective(self, config: ConfigDict) -> Loss:
        return preference(config, "softmax", 1.0, config.capo_nce.nll_weight)

    def reference(self, config: ConfigDict) -> str:
        return "pooled"


def preference(config: ConfigDict, name: str, beta: float, nll_weight: float) -> Objective:
    """Those of the loss's keys that hold a float are inputs of the step, so that their values train together."""
    added, tokens = registry.find("loss", name), config.data.max_response_tokens
    keywords = registry.keywords(added.function if added else LOSSES[name], name, config)
    numbers = {key: keywords.pop(key) for key in list(keywords) if isinstance(keywords[key], float)}
    loss = dataclasses.replace(added, keywords=keywords) if added else LOSSES[name]
    by_token = any(field.startswith("token") for field in fields_read(loss, config.capo.max_contrasts, tokens))
    return Objective(
        loss, beta, nll_weight, tokens=tokens * by_token, keywords=(*numbers,), values=(*numbers.values(),)
    )


POOLED = Pooled("sft_pooled", pooled=True)
SFT = Trained("sft")
CONTROL = Trained("sft_continued", start=SFT, title="further SFT, on CAPO's targets and steps")
_UNMATCHED = ("sft_continued", "sft_shrunk", "sft")
CAPO = Trained(
    "capo",
    start=SFT,
    prefers=True,
    control=CONTROL,
    title="CAPO",
    controls=("sft_matched", "sft_extrapolated", *_UNMATCHED),
)
NCE = NoiseContrastive("capo_nce", start=SFT, prefers=True, control=CONTROL, title="CAPO-NCE", controls=_UNMATCHED)
