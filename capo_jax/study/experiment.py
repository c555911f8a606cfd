"""One config's data and model, and the stages that they call for."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.data.builders import load_corpus
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Corpus, Item, content
from capo_jax.data.encoding import Codec
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.label_evaluator import LabelEvaluator
from capo_jax.models import tokenizer
from capo_jax.study.backbone import Backbone, find_source
from capo_jax.study.labelling import Labelling
from capo_jax.study.methods import EXPLAINERS, LABELLERS, METHODS, TRAINED, Prompted, Rule
from capo_jax.study.stages import Stage


@dataclasses.dataclass(frozen=True)
class Experiment:
    """
    Attributes:
        dry: Names a model by its name and not by its weights, which are then never fetched. Stages
            are shared just as in a real run, under other keys.
        given: A corpus to use in the place of `data.source`.
    """

    config: ConfigDict
    workdir: epath.Path = dataclasses.field(default_factory=epath.Path)
    dry: bool = False
    given: Corpus | None = None

    @functools.cached_property
    def whole_corpus(self) -> Corpus:
        """Before any subset is taken. Evaluators are fitted on this, so they are the same in all cells."""
        data = self.config.data
        corpus = self.given or load_corpus(data.source, ReadOptions.of(data))
        return corpus.fold(data.fold, data.folds) if data.folds else corpus

    @functools.cached_property
    def corpus(self) -> Corpus:
        data = self.config.data
        corpus = self.whole_corpus.first(data.max_items) if data.max_items else self.whole_corpus
        return corpus.train_fraction(data.train_fraction, self.config.seed)

    @functools.cached_property
    def annotators(self) -> tuple[str, ...]:
        """The targets."""
        if not self.corpus.annotators:
            raise CapoError(f"{self.corpus.name} has no train items. Give a folder with all splits, or set data.folds.")
        if EVERYONE in self.corpus.annotators:
            raise CapoError(f"{self.corpus.name} has an annotator called {EVERYONE!r}, which results use for everyone.")
        for name in self.config.data.annotators:
            if name not in self.whole_corpus.annotators:
                raise unknown("annotator in data.annotators", name, self.whole_corpus.annotators)
            if name not in self.corpus.annotators:
                raise CapoError(f"{name} has no training item. Raise data.max_items or data.train_fraction.")
        return tuple(sorted(self.config.data.annotators)) or self.corpus.annotators

    @functools.cached_property
    def contrast_policy(self) -> ContrastPolicy:
        capo = self.config.capo
        return ContrastPolicy(self.corpus.task, capo.contrast, capo.tolerance, capo.max_contrasts, self.config.seed)

    @functools.cached_property
    def backbone(self) -> Backbone:
        return Backbone(self.config, find_source(self.config.model.name))

    @functools.cached_property
    def labelling(self) -> Labelling:
        return Labelling(self.config, self.corpus, self.workdir)

    @functools.cached_property
    def subject(self) -> Backbone:
        """The model that the cell's results are named for: the encoder, if no method needs a decoder."""
        needs_decoder = not all(name in LABELLERS or isinstance(METHODS[name], Rule) for name in self.config.methods)
        has_encoder = self.labelling.models or self.backbone.source.is_encoder
        return self.labelling.encoder if has_encoder and not needs_decoder else self.backbone

    @functools.cached_property
    def codec(self) -> Codec:
        return self.backbone.codec(self.backbone.make_tokenizer(self._training_text()), self.corpus.task)

    @functools.cached_property
    def trained_methods(self) -> list[str]:
        """In the order of training, with SFT if anything continues from it."""
        wanted = {name for name in self.config.methods if name in TRAINED}
        wanted |= {"sft" for name in wanted if TRAINED[name].continues_sft}
        return [name for name in TRAINED if name in wanted]

    @functools.cached_property
    def explainers(self) -> list[str]:
        return [name for name in self.config.methods if name in EXPLAINERS]

    def owners(self, method: str) -> tuple[str, ...]:
        """Whom `method` trains a model for."""
        return (EVERYONE,) if TRAINED[method].pooled else self.annotators

    def held_out(self, split: str, annotator: str) -> list[Item]:
        items = self.corpus.splits[split][: self.config.eval.max_items or None]
        return [item for item in items if annotator == EVERYONE or item.by(annotator)]

    def label_evaluator(self, split: str) -> LabelEvaluator:
        """Annotators whom training never saw are scored only if every method of the run can answer for them."""
        targets = self.config.data.annotators if set(self.config.methods) <= LABELLERS.keys() else self.annotators
        return LabelEvaluator(self.corpus.task, self.held_out(split, EVERYONE), targets, split)

    def learning_rate(self, method: str) -> float:
        config = self.config
        if not TRAINED[method].continues_sft:
            return config.sft.learning_rate
        return (not TRAINED[method].prefers and config.sft_continued.learning_rate) or config.capo.learning_rate

    def epochs(self, method: str) -> float:
        return (self.config.capo if TRAINED[method].continues_sft else self.config.sft).epochs

    def training_stage(self, method: str, annotator: str) -> Stage:
        config, kind = self.config, TRAINED[method]
        inputs = self._training_inputs(method, EVERYONE if kind.pooled else annotator)
        if kind.continues_sft:
            capo = config.capo
            inputs["sft"] = self.training_stage("sft", annotator).key
            inputs["contrasts"] = [
                capo.contrast,
                capo.max_contrasts,
                capo.tolerance if capo.contrast == "near" else None,
            ]
        if kind.prefers:
            inputs["objective"] = [config.capo.loss, config.capo.beta, config.capo.nll_weight]
            inputs["reference"] = self.reference_stage(annotator).key
        return Stage(self.workdir, "train", method, inputs)

    def explainer_stage(self, method: str) -> Stage:
        """It has SFT's settings. An oracle shares its twin's."""
        inputs = self._training_inputs("sft", EVERYONE)
        if not EXPLAINERS[method].bridged:
            return Stage(self.workdir, "train", "posthoc", inputs)
        inputs["bridge"] = [self.labelling.training_stage("passport", EVERYONE).key, self.config.prefix_bridge.joint]
        return Stage(self.workdir, "train", "prefix_bridge", inputs)

    def reference_stage(self, annotator: str) -> Stage:
        return Stage(self.workdir, "reference", "reference", {"sft": self.training_stage("sft", annotator).key})

    def prediction_stage(self, method: str, annotator: str, split: str) -> Stage:
        config, kind = self.config, METHODS[method]
        inputs: dict[str, Any] = {
            "method": method,
            "annotator": annotator,
            "split": split,
            "items": storage.digest(content(self.held_out(split, annotator))),
            "train": self.corpus.digests["train"],
        }
        if not isinstance(kind, Rule):
            inputs["sampling"] = [config.seed, config.eval.samples, config.eval.temperature]
        if method in TRAINED:
            inputs["model"] = self.training_stage(method, annotator).key
        if method in EXPLAINERS:
            classifier = self.labelling.training_stage("passport", EVERYONE)
            inputs["model"] = [self.explainer_stage(method).key, classifier.key, self.corpus.digests["dev"]]
        if isinstance(kind, Prompted):
            inputs |= {"model": self._model, "ends": "with the explanation's line"}
        if method == "few_shot":
            inputs["few_shot"] = config.few_shot.to_dict()
        return Stage(self.workdir, "predict", "predict", inputs)

    @functools.cached_property
    def prediction_stages(self) -> dict[tuple[str, str, str], Stage]:
        """By (method, annotator, split)."""
        return {
            (method, annotator, split): self.prediction_stage(method, annotator, split)
            for method in self.config.methods
            if method not in LABELLERS
            for annotator in self.annotators
            for split in self.config.eval.splits
            if self.held_out(split, annotator)
        }

    @functools.cached_property
    def score_stage(self) -> Stage:
        encoder = self.config.eval.encoder
        if encoder and self.prediction_stages and not self.dry:
            source = find_source(encoder)
            encoder = [source.config, source.fingerprint, tokenizer.fingerprint(tokenizer.load_tokenizer(source.name))]
        inputs = {
            "predictions": [stage.key for stage in self.prediction_stages.values()],
            "evaluators": [self.whole_corpus.digests["train"], encoder],
            "labels": [stage.key for stage in self.labelling.prediction_stages.values()],
            "scored": [self.label_evaluator(split).digest for split in self.config.eval.splits],
        }
        return Stage(self.workdir, "score", "score", inputs)

    def stages(self) -> list[Stage]:
        training = [self.training_stage(m, owner) for m in self.trained_methods for owner in self.owners(m)]
        needs_reference = any(TRAINED[method].prefers for method in self.trained_methods)
        references = [self.reference_stage(annotator) for annotator in self.annotators if needs_reference]
        rivals = [*self.labelling.stages(), *map(self.explainer_stage, self.explainers)]
        stages = [*rivals, *training, *references, *self.prediction_stages.values(), self.score_stage]
        return list({stage.key: stage for stage in stages}.values())  # An oracle shares its twin's training.

    def _training_inputs(self, method: str, annotator: str) -> dict[str, Any]:
        config = self.config
        return {
            "model": self._model,
            "data": self.corpus.digests["train"],
            "annotator": annotator,
            "seed": config.seed,
            "lora": config.lora.to_dict() if config.lora.rank else None,
            "batch": [config.batch.rows, config.batch.row_length],
            "optimizer": config.optimizer.to_dict(),
            "learning_rate": self.learning_rate(method),
            "epochs": self.epochs(method),
        }

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        """All that decides which ids the model sees, and what it makes of them."""
        source, codec = self.backbone.source, self.codec
        weights = self.config.seed if source.preset is not None else source.name if self.dry else source.fingerprint
        return {
            "architecture": storage.digest(dataclasses.asdict(self.backbone.policy.model.arch)),
            "weights": weights,
            "dtype": self.backbone.dtype,
            "tokenizer": tokenizer.fingerprint(codec.tokenizer),
            "encoding": [codec.chat_template, codec.max_prompt_tokens, codec.max_response_tokens],
        }

    def _training_text(self) -> Iterator[str]:
        task = self.whole_corpus.task
        for item in self.whole_corpus.splits["train"]:
            yield task.prompt(item.inputs)
            yield from (task.response(a.label, a.explanation) for a in item.annotations)
