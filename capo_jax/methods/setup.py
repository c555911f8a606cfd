"""One config's data and models: all that a method has to work with. Nothing is loaded until it is needed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from etils import epath
from ml_collections import ConfigDict

from capo_jax.data import crowds
from capo_jax.data.builders import load_corpus
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import NEW, Annotation, Corpus, Item, keeping
from capo_jax.data.encoding import Codec
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.other_source import tested_on
from capo_jax.data.swaps import Swaps
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.baselines import Histories
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import Backbone, find_source
from capo_jax.methods.rivals.inputs import LabelInputs
from capo_jax.models import tokenizer
from capo_jax.models.axes import Tree

T = TypeVar("T")


class Origin(NamedTuple):
    """A model from another work directory, for `capo adapt` to go on from.

    Attributes:
        about: Names its weights.
        rejected: By training item, the answers that the annotator turned down.
        trained: The ids of the annotator's items that it has learnt from.
    """

    about: Mapping[str, Any]
    weights: Callable[[], Tree]
    has_embedding: bool
    codec: Codec
    rejected: Mapping[str, tuple[Annotation, ...]]
    trained: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Setup:
    """
    Attributes:
        dry: Names a model by its name and not by its weights, which are then never fetched. Stages
            are shared just as in a real run, under other keys.
        given: A corpus to use in the place of `data.source`.
        asked: The items of the split NEW.
    """

    config: ConfigDict
    workdir: epath.Path = dataclasses.field(default_factory=epath.Path)
    dry: bool = False
    given: Corpus | None = None
    origin: Origin | None = None
    asked: tuple[Item, ...] = ()
    _remembered: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what a method, which holds no state, would otherwise work out for each annotator."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @functools.cached_property
    def whole_corpus(self) -> Corpus:
        """Before any subset is taken. Evaluators are fitted on this, so they are the same in all cells."""
        data = self.config.data
        corpus = self.given or load_corpus(data.source, ReadOptions.of(data))
        corpus = corpus.fold(data.fold, data.folds) if data.folds else corpus
        return tested_on(corpus, self.config.eval.source, ReadOptions.of(data)) if self.config.eval.source else corpus

    @functools.cached_property
    def corpus(self) -> Corpus:
        data = self.config.data
        corpus = self.whole_corpus.first(data.max_items) if data.max_items else self.whole_corpus
        corpus, count = corpus.train_fraction(data.train_fraction, self.config.seed), self.config.adapt.annotations
        corpus = corpus.per_annotator(data.per_annotator, self.config.seed, data.annotators)
        corpus = corpus.limited(data.annotators, count, self.config.seed) if count else corpus
        return dataclasses.replace(corpus, splits={**corpus.splits, NEW: self.asked}) if self.asked else corpus

    @functools.cached_property
    def pool(self) -> Corpus:
        """What one model for everyone learns from. Newcomers have not arrived yet."""
        if not self.config.adapt.annotations:
            return self.corpus
        newcomers = set(self.annotators)
        splits = {split: keeping(own, lambda _, n: n not in newcomers) for split, own in self.corpus.splits.items()}
        return dataclasses.replace(self.corpus, splits=splits)

    @functools.cached_property
    def histories(self) -> Histories:
        return Histories(self.corpus)

    @functools.cached_property
    def swaps(self) -> Swaps | None:
        return Swaps.read(self.config.fairness.swaps) if self.config.fairness.swaps else None

    @property
    def is_crowd(self) -> bool:
        return len(self.annotators) > crowds.CROWD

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
        source = find_source(self.config.model.name, self.config.model.revision, self.workdir)
        return Backbone(self.config, dataclasses.replace(source, dry=self.dry))

    @functools.cached_property
    def label_inputs(self) -> LabelInputs:
        return LabelInputs(self.config, self.corpus, self.workdir)

    @functools.cached_property
    def codec(self) -> Codec:
        if self.origin:
            return self.origin.codec
        return self.backbone.codec(self.backbone.make_tokenizer(self._training_text()), self.corpus.task)

    def held_out(self, split: str, annotator: str) -> list[Item]:
        items = self.asked if split == NEW else self.corpus.splits[split][: self.config.eval.max_items or None]
        if annotator == EVERYONE:
            return list(items)
        return self.remembered(("held out", split), lambda: crowds.by_annotator(items)).get(annotator, [])

    @functools.cached_property
    def model_identity(self) -> dict[str, Any]:
        """All that decides which ids the model sees, and what it makes of them."""
        source, codec = self.backbone.source, self.codec
        weights = self.config.seed if source.preset is not None else source.title if self.dry else source.fingerprint
        return {
            "architecture": self.backbone.policy.model.arch.fingerprint,
            "weights": weights,
            "dtype": self.backbone.dtype,
            "tokenizer": tokenizer.fingerprint(codec.tokenizer),
            "encoding": [codec.chat_template, codec.max_prompt_tokens, codec.max_response_tokens, *codec.mends],
        }

    def _training_text(self) -> Iterator[str]:
        task = self.whole_corpus.task
        for item in self.whole_corpus.splits["train"]:
            yield task.prompt(item.inputs)
            yield from (task.response(a.label, a.explanation) for a in item.annotations)
