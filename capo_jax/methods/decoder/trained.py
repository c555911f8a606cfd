"""SFT, and the methods that continue from it."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from ml_collections import ConfigDict

from capo_jax import seeds, storage
from capo_jax.console import listed, log
from capo_jax.data import crowds
from capo_jax.data.contrasts import shuffle_authors
from capo_jax.data.corpus import Corpus, Item, content
from capo_jax.data.examples import Example
from capo_jax.data.packing import ResponseGroup
from capo_jax.data.pipeline import RowStream
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.decoder import reference, training_data
from capo_jax.methods.decoder.prediction import Decoding
from capo_jax.methods.decoder.training_data import CUTS, References, TrainingData, Voice
from capo_jax.methods.setup import Setup
from capo_jax.models.adapters import Policy, cue
from capo_jax.models.axes import Tree
from capo_jax.settings import registry
from capo_jax.settings.config import Reads, section
from capo_jax.storage import Record
from capo_jax.training.inference import Runner
from capo_jax.training.loop import AdapterRun
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Loss, Recipe
from capo_jax.workdir.stages import CURVE_FILE, Attempt, Job, Stage

_TRAINING = Reads(
    "optimizer.schedule",
    seed="seed",
    lora=section("lora", "rank", "alpha"),
    batch=["batch.rows", "batch.row_length"],
    optimizer=section("optimizer", "warmup", "clip_norm", "weight_decay"),
)
_ADAPTERS = Reads("lora.targets")
_BEST = Reads("train.keep", dev_every="train.eval_every")
_RISE = 0.01  # Nats a token. A smaller rise of dev NLL is noise.
_WATCHED = 512  # The most dev examples for a curve. All of them at every turn would grow with the data's square.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained(Decoding):
    """A subclass can train on other `items`, or with another `objective`.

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

    def corpus(self, setup: Setup) -> Corpus:
        return setup.pool if self.pooled else setup.corpus

    def items(self, setup: Setup) -> Iterable[Item]:
        items = self.corpus(setup).splits["train"]
        return shuffle_authors(items, setup.config.seed) if self.shuffled else items

    def objective(self, config: ConfigDict) -> Loss:
        capo, source = config.capo, "".join(registry.hashes("loss", [config.capo.loss]).values())
        return Objective(capo.loss, capo.beta, capo.nll_weight, source) if self.prefers else Objective()

    def schedule(self, config: ConfigDict) -> Record:
        phase = config.capo if self.start else config.sft
        own = config.sft_continued.learning_rate if self.start and not self.prefers else 0
        return {"learning_rate": own or phase.learning_rate, "epochs": phase.epochs}

    def source(self, config: ConfigDict) -> "Trained | None":
        """The method whose weights it begins with, unless they are fresh."""
        return self.start or (POOLED if config.sft.init == "pooled" and not self.pooled else None)

    def initial(self, setup: Setup, owner: str) -> Tree:
        if source := self.source(setup.config):
            return source.weights(setup, owner)
        return setup.backbone.initial_adapter(seeds.derive(setup.config.seed, "lora", owner))

    def policy(self, setup: Setup) -> Policy:
        """One annotator's model has an embedding if its source has any."""
        source = self.source(setup.config)
        has_embedding = bool(source and source.policy(setup).annotators)
        return dataclasses.replace(setup.backbone.policy, annotators=int(has_embedding))

    def voices(self, setup: Setup, owner: str, split: str = "train") -> list[Voice]:
        if split != "train":
            items = self._dev_items(setup, owner)
        elif owner == EVERYONE:
            items = list(self.items(setup))
        else:
            items = setup.remembered((self, "items"), lambda: crowds.by_annotator(self.items(setup))).get(owner, [])
        return [Voice(owner, items, cue() if self.policy(setup).annotators else ())]

    def skipped(self, setup: Setup) -> dict[str, list[str]]:
        return {} if self.pooled else setup.remembered((self, "skipped"), lambda: self._lacking(setup))

    def owners(self, setup: Setup) -> tuple[str, ...]:
        """Whom it trains a model for."""
        return (EVERYONE,) if self.pooled else self.targets(setup)

    def stage(self, setup: Setup, annotator: str) -> Stage:
        owner = EVERYONE if self.pooled else annotator
        return setup.remembered(
            (self, "stage", owner), lambda: Stage(setup.workdir, "train", self.name, self.inputs(setup, owner), owner)
        )

    def inputs(self, setup: Setup, owner: str) -> Record:
        config, capo, corpus = setup.config, setup.config.capo, self.corpus(setup)
        inputs: Record = {"model": setup.model_identity, "data": corpus.digests["train"], "annotator": owner}
        inputs |= _TRAINING(config) | self.reads(config) | self.schedule(config)
        inputs |= _ADAPTERS(config) if config.lora.rank else {"lora": None}
        if setup.swaps and config.fairness.weight:
            inputs["fairness"] = [setup.swaps.digest, config.fairness.weight]
        if self._keeps_best(config):
            inputs |= _BEST(config) | {"dev": storage.digest(content(self._dev_items(setup, owner)))}
        if setup.remembered("circles", lambda: any(len(crowds.circles(i)) > 1 for i in setup.corpus.splits["train"])):
            inputs["circles"] = crowds.CIRCLE
        if source := self.source(config):
            inputs["sft" if self.start else "init"] = source.stage(setup, owner).key
        if self.start:
            tolerance = capo.tolerance if capo.contrast == "near" else None
            inputs["contrasts"] = [capo.contrast, capo.max_contrasts, tolerance]
            inputs |= registry.hashes("contrast", [capo.contrast])
        if self.start and self.prefers:
            inputs["objective"] = [capo.loss, capo.beta, capo.nll_weight]
            inputs["reference"] = reference.stage_of(self.start.stage(setup, owner)).key
            inputs |= registry.hashes("loss", [capo.loss])
        return inputs

    def check(self, setup: Setup) -> None:
        if source := self.source(setup.config):
            source.check(setup)
        if not self.corpus(setup).annotators:
            raise CapoError(f"{self.name} has nobody to learn from, since data.annotators makes everyone a newcomer.")
        if not self.targets(setup):
            lacking = ", and ".join(f"{listed(names)} with {lack}" for lack, names in self.skipped(setup).items())
            raise CapoError(f"{self.name} can serve nobody: {setup.corpus.name} leaves {lacking}. Change that setting.")
        if setup.config.train.keep == "best" and not setup.held_out("dev", EVERYONE):
            raise CapoError(f"train.keep=best needs dev items, and {setup.corpus.name} has none. Set data.folds=10.")

    def training(self, setup: Setup, owners: Sequence[str] | None = None) -> Iterator[Job]:
        if source := self.source(setup.config):
            yield from source.training(setup, None if source.pooled else owners)
        owners = self.owners(setup) if owners is None else owners
        if self.start and self.prefers:
            models, frozen = [self.start.stage(setup, owner) for owner in owners], self.start.runner
            voices = functools.partial(self.voices_scored, setup)
            yield from reference.jobs(setup, models, functools.partial(frozen, setup), voices)
        stages, work = [self.stage(setup, owner) for owner in owners], functools.partial(self._train, setup)
        yield from Job.in_groups(stages, work, setup.backbone.adapters_at_once, functools.partial(self._cost, setup))

    def voices_scored(self, setup: Setup, owner: str) -> list[Voice]:
        """By the reference pass. All methods with one `start` share it, whichever items they train on."""
        return SFT.voices(setup, owner)

    def weights(self, setup: Setup, annotator: str) -> Tree:
        checkpoint = self.stage(setup, annotator).checkpoint
        return adapter_runs.read_weights(checkpoint, self.policy(setup), setup.backbone.mesh)

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        return {"model": self.stage(setup, annotator).key}

    def runner(self, setup: Setup, annotator: str) -> Runner:
        read = functools.partial(self.weights, setup, annotator)
        is_kept = self.pooled and setup.config.lora.rank
        return setup.backbone.runner(setup.remembered((self, "weights"), read) if is_kept else read())

    def record(self, setup: Setup) -> Record:
        return super().record(setup) | {"models": self.models(setup)}

    def models(self, setup: Setup) -> Record:
        """By method and annotator, with those that it continues from. FLOPs include theirs."""
        source, owners, own = self.source(setup.config), self.owners(setup), {}
        earlier, has_embedding = source.models(setup) if source else {}, self.policy(setup).annotators
        for stage in (self.stage(setup, owner) for owner in owners):
            done = stage.record()
            model = own[stage.owner] = adapter_runs.files(stage) | {"flops": done["flops"], "counts": done["counts"]}
            model |= {"embeddings": [stage.owner]} if has_embedding else {}
            if source and source.pooled:  # Each has a share, so that a sum over annotators counts it once.
                model["flops"] += earlier[source.name][EVERYONE]["flops"] // len(owners)
            elif source:
                model["flops"] += earlier[source.name][stage.owner]["flops"]
            if self.start and self.prefers:
                model["flops"] += reference.stage_of(self.start.stage(setup, stage.owner)).record()["flops"]
        return earlier | {self.name: own}

    def warnings(self, setup: Setup) -> Iterator[str]:
        if self.start:
            yield from self.start.warnings(setup)
        elif setup.config.train.keep == "last":
            curves = ((name, self.stage(setup, name).output(CURVE_FILE)) for name in self.owners(setup))
            yield from self._overfitting((name, storage.read_records(path)) for name, path in curves)

    def dev_groups(self, setup: Setup, owner: str) -> list[ResponseGroup]:
        return [example.group for example in training_data.examples_of(setup, self.voices(setup, owner, "dev"))[0]]

    def examples(self, setup: Setup, owner: str) -> tuple[list[Example], dict[str, int]]:
        policy = setup.contrast_policy if self.start else None
        examples, counts = training_data.examples_of(setup, self.voices(setup, owner), policy)
        return examples, counts if self.prefers else counts | {"pairs": 0, "contrasts_dropped": 0}

    def data(self, setup: Setup, owners: Sequence[str], references: References | None = None) -> Iterator[TrainingData]:
        """For adapters that train together."""
        config, made = setup.config, {owner: self.examples(setup, owner) for owner in owners}
        rows = [training_data.pack(setup, made[name][0], self.prefers, (references or {}).get(name)) for name in owners]
        rows = training_data.trimmed(setup, rows) if self.start and not self.prefers else rows
        phase, steps = "capo" if self.start else "sft", (self.schedule(config)["epochs"], config.batch.rows)
        for name, own in zip(owners, rows, strict=True):
            yield TrainingData(RowStream(own, seeds.derive(config.seed, phase, name), *steps), made[name][1])

    def recipe(self, setup: Setup) -> Recipe:
        objective, weight = self.objective(setup.config), setup.config.fairness.weight
        if weight and isinstance(objective, Objective):
            objective = dataclasses.replace(objective, labels=len(setup.corpus.task.labels), fairness_weight=weight)
        adapters = min(1 if self.pooled else len(setup.annotators), setup.backbone.adapters_at_once)
        return dataclasses.replace(setup.backbone.recipe(objective, adapters), policy=self.policy(setup))

    def _lacking(self, setup: Setup) -> dict[str, list[str]]:
        least, contrast, found = setup.config.data.min_annotations, setup.config.capo.contrast, dict[str, list[str]]()
        for name in setup.annotators:
            written = sum(len(item.by(name)) for voice in self.voices(setup, name) for item in voice.items)
            if written == setup.config.data.per_annotator > 0:  # So that every amount of data has the same people.
                written = setup.whole_corpus.annotations_written[name]
            if written < max(least, 1):
                found.setdefault(f"fewer annotations than data.min_annotations={least}", []).append(name)
            elif self.prefers and not self.examples(setup, name)[1]["pairs"]:
                found.setdefault(f"no preference pair under capo.contrast={contrast}", []).append(name)
        return found

    def _keeps_best(self, config: ConfigDict) -> bool:
        return not self.start and config.train.keep == "best"

    def _dev_items(self, setup: Setup, owner: str) -> Sequence[Item]:
        if owner == EVERYONE:
            return setup.pool.splits["dev"][: setup.config.eval.max_items or None]
        return setup.held_out("dev", owner)

    def _overfitting(self, curves: Iterable[tuple[str, list[Record]]]) -> Iterator[str]:
        nlls = {name: [point["dev_nll"] for point in own if "dev_nll" in point] for name, own in curves}
        if rises := {name: own[-1] - min(own) for name, own in nlls.items() if own and own[-1] - min(own) > _RISE}:
            yield (
                f"Dev NLL rose during {self.name} for {listed(list(rises))}, by up to {max(rises.values()):.3f}. "
                "A control that overfits flatters CAPO: set train.keep=best, or lower sft.epochs."
            )

    def _cost(self, setup: Setup, stage: Stage) -> Record:
        return adapter_runs.cost(setup.backbone.policy, next(self.data(setup, [stage.owner])).stream)

    def _train(self, setup: Setup, attempts: Sequence[Attempt]) -> Iterator[Record]:
        backbone, names, start = setup.backbone, [attempt.stage.owner for attempt in attempts], self.start
        references = {name: reference.read(start.stage(setup, name)) for name in names if start and self.prefers}
        data = list(self.data(setup, names, references))
        runs = [self._run(setup, attempt, own) for attempt, own in zip(attempts, data, strict=True)]
        trainer = backbone.trainer(self.recipe(setup), backbone.frozen, self.schedule(setup.config)["learning_rate"])
        for record, own in zip(adapter_runs.train(trainer, attempts, runs), data, strict=True):
            yield record | {"counts": own.counts} | adapter_runs.cost(backbone.policy, own.stream)
        # Now, before hours are spent on what continues from it.
        if not (start or setup.is_crowd) and setup.config.train.keep == "last":
            for warning in self._overfitting((run.name, run.curve.points) for run in runs):
                log.warning("%s", warning)

    def _run(self, setup: Setup, attempt: Attempt, data: TrainingData) -> AdapterRun:
        backbone, owner, keeps_best = setup.backbone, attempt.stage.owner, self._keeps_best(setup.config)
        dev, is_one_of_many = self.dev_groups(setup, owner), setup.is_crowd and not self.pooled
        dev = dev if keeps_best else dev[:: -(-len(dev) // _WATCHED) or 1]
        for count in (count for count in CUTS if data.counts.get(count) and not is_one_of_many):
            log.warning("%s %s: %d %s.", self.name, owner, data.counts[count], CUTS[count])

        def dev_nll(weights: Tree) -> float | None:
            return adapter_runs.mean_nll(backbone.runner(weights, interruptible=False), dev)

        initial, is_light = functools.partial(self.initial, setup, owner), is_one_of_many and setup.config.lora.rank
        run = adapter_runs.make_run(attempt, data.stream, initial, dev_nll, bool(is_light))
        return dataclasses.replace(run, keeps_best=keeps_best)


POOLED = Trained("sft_pooled", pooled=True)
SFT = Trained("sft")
CONTROL = Trained("sft_continued", start=SFT, title="further SFT, on CAPO's targets and steps")
CAPO = Trained(
    "capo", start=SFT, prefers=True, title="CAPO", controls=("sft_matched", "sft_extrapolated", "sft_continued", "sft")
)
