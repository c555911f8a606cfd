"""One cell: asks each method for its stages, runs them, and scores the predictions."""

import functools
import itertools
import textwrap
from typing import Any

from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.console import listed, log, progress_bar
from capo_jax.data import crowds
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import Evaluator, LabelEvaluator, Scores
from capo_jax.evaluation.item_scores import EVERYONE, HUMAN
from capo_jax.evaluation.metrics import style
from capo_jax.evaluation.metrics.answers import Case, Fitted, ItemAnswer
from capo_jax.methods.backbone import Backbone, find_source
from capo_jax.methods.decoder.matched import along_temperatures
from capo_jax.methods.method import Method
from capo_jax.methods.setup import Setup
from capo_jax.methods.table import METHODS
from capo_jax.models import tokenizer
from capo_jax.models.embedder import Embedder
from capo_jax.settings import registry, validation
from capo_jax.settings.config import Reads
from capo_jax.storage import Record
from capo_jax.training import hosts, meshes
from capo_jax.workdir.stages import Attempt, Job, Listener, Stage

SCORES_FILE = "scores.json"

_CURVES = Reads("eval.temperatures", "eval.curves")


def validate(config: ConfigDict) -> None:
    validation.validate(config, METHODS)
    if config.eval.curves and not config.eval.temperatures:
        raise CapoError("eval.curves is set, so eval.temperatures must give the points of the curves.")
    tempering = [name for name in config.methods if METHODS[name].tempers]
    if others := [name for name in config.eval.curves if name not in tempering]:
        possible = ", ".join(tempering) or "none"
        raise CapoError(f"eval.curves names {listed(others)}. Of the run's methods, these can have one: {possible}.")


class Experiment(Setup):
    @property
    def methods(self) -> list[Method]:
        return [METHODS[name] for name in self.config.methods]

    @property
    def needs(self) -> set[str]:
        return {model for method in self.methods for model in method.needs}

    @functools.cached_property
    def subject(self) -> Backbone:
        """The model that the cell's results are named for: the encoder, if no method needs a decoder."""
        is_encoder = "decoder" not in self.needs and ("encoder" in self.needs or self.backbone.source.is_encoder)
        return self.label_inputs.encoder if is_encoder else self.backbone

    def check(self) -> None:
        """Finds what the data makes impossible before any weights load, and not after hours of SFT."""
        _ = self.annotators, self.contrast_policy, meshes.make_mesh(**self.config.mesh)
        for split in self.config.eval.splits:
            if not self.label_evaluator(split).scored:
                raise CapoError(
                    f"{self.corpus.name} has no {split} item by the annotators to train. "
                    "Change eval.splits, or split all items anew with data.folds=10."
                )
        for method in self.methods:
            method.check(self)
        items = (item for own in self.corpus.splits.values() for item in own)
        if self.swaps and not self.origin and not any(self.swaps.twin(item.inputs) for item in items):
            raise CapoError(f"No item of {self.corpus.name} has a term of {self.config.fairness.swaps}.")
        log.info("One prompt and response:\n%s", textwrap.indent(self.corpus.example(), "    "))
        for warning in [*self.corpus.notes.get("warnings", []), *self.style_notes]:
            log.warning("%s", warning)
        for lack, (methods, names) in self.skipped.items():
            count = f"{len(names):,} of {len(self.annotators):,} annotators"
            log.warning("%s have %s, and are skipped by %s: %s.", count, lack, ", ".join(methods), listed(names))

    @functools.cached_property
    def skipped(self) -> dict[str, tuple[list[str], list[str]]]:
        """By what they lack: the methods that skip some targets, and those targets."""
        found: dict[str, tuple[list[str], list[str]]] = {}
        for method in self.methods:
            for lack, names in method.skipped(self).items():
                methods, known = found.get(lack, ([], []))
                found[lack] = [*methods, method.name], sorted({*known, *names})
        return found

    @functools.cached_property
    def style_notes(self) -> list[str]:
        train = self.whole_corpus.splits["train"]
        return style.notes(style.features_of(a.explanation for i in train for a in i.annotations if a.explanation))

    @functools.cached_property
    def training(self) -> list[Job]:
        """In the order of the table, with shared jobs once."""
        jobs = (job for name in METHODS if name in self.config.methods for job in METHODS[name].training(self))
        return list({tuple(stage.key for stage in job.stages): job for job in jobs}.values())

    @functools.cached_property
    def curves(self) -> list[tuple[float, Method]]:
        """Each method of `eval.curves`, or else every method, at each of `eval.temperatures`."""
        temperatures, wanted = self.config.eval.temperatures, self.config.eval.curves or self.config.methods
        tempered: list[Any] = [m for m in self.methods if m.tempers and temperatures and m.name in wanted]
        return [point for method in tempered for point in along_temperatures(method, temperatures).items()]

    @functools.cached_property
    def prediction(self) -> list[Job]:
        methods = [*self.methods, *(method for temperature, method in self.curves if temperature != 1)]
        return [job for method in methods for job in method.prediction(self)]

    @functools.cached_property
    def score_stage(self) -> Stage:
        stages = [stage for job in self.prediction for stage in job.stages]
        encoder, answers = self.config.eval.encoder, [stage for stage in stages if stage.kind == "predict"]
        if encoder and answers and not self.dry:
            source = find_source(encoder)
            encoder = [source.config, source.fingerprint, tokenizer.fingerprint(source.load_tokenizer())]
        answers.sort(key=lambda s: (self.config.methods.index(s.inputs["method"]), s.inputs["annotator"]))
        inputs = {
            "predictions": [stage.key for stage in answers],
            "evaluators": [self.whole_corpus.digests["train"], encoder],
            "labels": [stage.key for stage in stages if stage.kind == "label"],
            "scored": [self.label_evaluator(split).digest for split in self.config.eval.splits],
        }
        extra = registry.hashes("metric", self.config.eval.metrics) | _CURVES(self.config)
        if len(self.whole_corpus.annotators) > crowds.LINEUP:
            extra["lineup"] = crowds.LINEUP
        if self.skipped:  # They may have no prediction, but their own text is scored.
            extra["skipped"] = self.skipped
        return Stage(self.workdir, "score", "score", inputs | extra)

    def stages(self) -> list[Stage]:
        return [*(stage for job in self.training + self.prediction for stage in job.stages), self.score_stage]

    def run(self, listener: Listener) -> Record:
        """Does what is not done yet. Returns the content of the score stage's file."""
        for title, alike in itertools.groupby((*self.training, *self.prediction), lambda job: job.title):
            jobs = list(alike)
            with progress_bar(title if self.is_crowd and len(jobs) > 1 else None, len(jobs)) as advance:
                for job in jobs:
                    job.complete(listener)
                    advance()
        Job.of(self.score_stage, self._score).complete(listener)
        return storage.read_json(self.score_stage.output(SCORES_FILE))

    def label_evaluator(self, split: str) -> LabelEvaluator:
        """Annotators whom training never saw are scored only if every method of the run can answer for them."""
        targets = self.annotators if any(method.answers for method in self.methods) else self.config.data.annotators
        return LabelEvaluator(self.corpus.task, self.held_out(split, EVERYONE), targets, split)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        options, corpus = self.config.eval, self.whole_corpus
        embed = Embedder(find_source(options.encoder)) if options.encoder else None
        absent = {name for _, names in self.skipped.values() for name in names}
        return Evaluator(Fitted(corpus.task, corpus.splits["train"], embed), registry.metrics(options.metrics), absent)

    def _score(self, attempt: Attempt) -> Record:
        log.info("Scoring")
        with hosts.interruptible():
            content = self._scores()
        hosts.on_leader(lambda: storage.write_json(attempt.folder / SCORES_FILE, content))
        return {}

    def _scores(self) -> Record:
        scores, generations = Scores(), []
        for split in self.config.eval.splits:
            answers = {method.name: cases for method in self.methods if (cases := method.cases(self, split))}
            human = [Case(name, item) for name in self.annotators for item in self.held_out(split, name)]
            for name, cases in ({HUMAN: human} | answers if answers else {}).items():
                self.evaluator.score(cases, name, split, scores, METHODS[name].figures(self) if name in answers else {})
                generations += [self._generation(case, name, split) for case in cases if case.prediction]
            for temperature, method in self.curves:
                self.evaluator.score_point(method.cases(self, split), method.name, split, temperature, scores)
            labelled = self.label_evaluator(split)
            labelled.score_floors(scores)
            for method in self.methods:
                if labels := method.labels(self, split):
                    labelled.score(labels, method.name, scores)
        return {**vars(scores), "generations": generations}

    def _generation(self, case: Case, method: str, split: str) -> Record:
        """The greedy label and the first sample, beside the human's, for people to read."""
        answer = ItemAnswer(case, self.evaluator.fitted)
        return {
            "split": split,
            "item": case.item.id,
            "annotator": case.annotator,
            "method": method,
            "inputs": "\n".join(f"{name}: {text}" for name, text in case.item.inputs.items()),
            "label": answer.label or "",
            "explanation": answer.texts[0] if answer.texts else "",
            "human_label": ", ".join(answer.gold),
            "human_explanation": " | ".join(answer.references),
        }
