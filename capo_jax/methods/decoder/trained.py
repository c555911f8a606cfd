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
from capo_jax.methods.decoder.examples import Examples, Voice
from capo_jax.methods.decoder.reference import Reference
from capo_jax.methods.decoder.speakers import Adapter, Fresh
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.inputs import Inputs, Items, by_owner, once_a_cell, once_for_the_data
from capo_jax.models.adapters import cue
from capo_jax.settings import registry
from capo_jax.steps.store import CURVE_FILE, Store
from capo_jax.storage import Record
from capo_jax.training.losses import LOSSES
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Loss

_RISE = 0.01  # Nats a token. A smaller rise of dev NLL is noise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained(Decoding):
    """A subclass can train on other `items`, or with another `objective` or `schedule`.

    Attributes:
        start: The method whose weights it continues from. It then sees CAPO's batches, on CAPO's schedule.
        prefers: Has the preference term, with `start` as its reference.
        pooled: One model for everyone's annotations.
        shuffled: Authors are shuffled within each item.
    """

    start: "Trained | None" = None
    prefers: bool = False
    pooled: bool = False
    shuffled: bool = False
    patience: ClassVar[int] = 0

    @property
    def control(self) -> "Trained | None":
        """What it would be without the preference term."""
        return CONTROL if self.start is SFT else self.start

    def corpus(self, cell: Inputs) -> Corpus:
        return cell.pool if self.pooled else cell.corpus

    def items(self, cell: Inputs) -> Iterable[Item]:
        items = self.corpus(cell).splits["train"]
        return shuffle_authors(items, cell.config.seed) if self.shuffled else items

    def objective(self, config: ConfigDict) -> Loss:
        if not self.prefers:
            return Objective()
        capo = config.capo
        return Objective(registry.find("loss", capo.loss) or LOSSES[capo.loss], capo.beta, capo.nll_weight)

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
        held_out = self.corpus(cell).splits[split][: cell.config.eval.max_items or None]
        return by_owner(list(self.items(cell)) if split == "train" else held_out)

    @once_a_cell
    def step(self, cell: Inputs, owner: str) -> Train:
        config, start = cell.config_of(self.name), self.initial(cell, owner)
        control = self.control if config.capo.max_cost and self.prefers else None
        order = seeds.derive(config.seed, "capo" if self.start else "sft", owner)
        return Train(
            self.name,
            owner,
            start,
            self.examples(cell, owner),
            self._fair_objective(cell),
            Optimizer.of(config, **self.schedule(config), seed=order),
            dev=Examples(cell.language_model, self.voices(cell, owner, "dev"), config.batch.row_length),
            reference=Reference("reference", owner, start, self.voices_scored(cell, owner)) if self.prefers else None,
            best_of_every=config.train.eval_every if config.train.keep == "best" and not self.start else 0,
            patience=self.patience,
            control=control.step(cell, owner) if control else None,
            max_cost=config.capo.max_cost if control else 0.0,
        )

    def examples(self, cell: Inputs, owner: str) -> Examples:
        config, policy = cell.config, cell.contrast_policy if self.start else None
        swaps = cell.swaps if config.fairness.weight else None
        return Examples(cell.language_model, self.voices(cell, owner), config.batch.row_length, policy, swaps)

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
            elif self.prefers and not self.examples(cell, name).has_pair():
                found.setdefault(f"no preference pair under capo.contrast={contrast}", []).append(name)
        return found

    def check(self, cell: Inputs) -> None:
        if source := self.source(cell.config):
            source.check(cell)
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


POOLED = Pooled("sft_pooled", pooled=True)
SFT = Trained("sft")
CONTROL = Trained("sft_continued", start=SFT, title="further SFT, on CAPO's targets and steps")
CAPO = Trained(
    "capo", start=SFT, prefers=True, title="CAPO", controls=("sft_matched", "sft_extrapolated", "sft_continued", "sft")
)
