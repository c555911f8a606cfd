"""What a cell's settings name: its items and its models. Methods make steps of these, and no step sees them whole."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.data import crowds
from capo_jax.data.builders import load_corpus
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Corpus, Item, covering, keeping
from capo_jax.data.encoding import Codec
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.other_source import tested_on
from capo_jax.data.swaps import Swaps
from capo_jax.errors import CapoError, unknown
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.backbone import LanguageModel, Model, codec_options, find_source, make_codec, make_tokenizer
from capo_jax.models.sources import Source
from capo_jax.settings import registry
from capo_jax.settings.config import ADDED, Settings, flatten, make_config
from capo_jax.steps.description import Describer

DEFAULT_ENCODER = "google-bert/bert-base-uncased"

Function = TypeVar("Function", bound=Callable)


class Items(tuple[Item, ...]):
    """As the field of a step. They are hashed once, however many steps have them."""

    @functools.cached_property
    def digest(self) -> str:
        return storage.digest(self)

    def describe_to(self, describer: Describer) -> str:
        describer(Item)
        return self.digest


class Library:
    """Finds data and models, each once for all the cells of a command.

    Attributes:
        dry: Names a model by its name and not by its weights, which are then never fetched. Steps are shared just as
            in a real run, under other names.
        given: A corpus to use in the place of `data.source`.
        keeps_leaks: Keeps the dev and test items whose inputs stand in train too.
    """

    def __init__(self, dry: bool = False, given: Corpus | None = None, keeps_leaks: bool = False) -> None:
        self.dry, self.given, self.keeps_leaks = dry, given, keeps_leaks
        self.corpus, self.source = functools.cache(self._corpus), functools.cache(self._source)
        self.encoder, self.codec = functools.cache(self._encoder), functools.cache(self._codec)

    def _corpus(
        self, source: str, options: ReadOptions, fold: int, folds: int, test: str, order: str, contrasts: str
    ) -> Corpus:
        corpus = self.given or load_corpus(source, options, needs_contrasts=contrasts == "people")
        corpus = corpus.fold(fold, folds) if folds else corpus
        corpus = tested_on(corpus, test, options) if test else corpus
        if order == "explanation_first":
            if not corpus.task.needs_explanation:
                raise CapoError(f"data.order is explanation_first, but not every label of {corpus.name} is explained.")
            corpus = dataclasses.replace(corpus, task=dataclasses.replace(corpus.task, explains_first=True))
        return corpus if self.given or self.keeps_leaks else corpus.without_leaks()

    def _source(self, name: str, revision: str = "") -> Source:
        return dataclasses.replace(find_source(name, revision), dry=self.dry)

    def _encoder(self, name: str, revision: str = "") -> Model:
        return Model(self.source(name, revision), is_encoder=True)

    def _codec(self, model: tuple[str, str], corpus: tuple, options: tuple) -> Codec:
        """`model` and `corpus` are the arguments that find them."""
        source, whole = self.source(*model), self.corpus(*corpus)
        return make_codec(source, make_tokenizer(source, _training_text(whole)), whole.task, *options)


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """Of one cell. Each is found when it is first asked for.

    Attributes:
        origin: The model of another work directory, for `capo adapt` to go on from.
        tuned: By method, the settings that a search chose or is trying for it.
    """

    config: ConfigDict
    library: Library = dataclasses.field(default_factory=Library)
    origin: Any = None
    tuned: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    remembered: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def having(self, tuned: Mapping[str, Settings]) -> "Inputs":
        """With other settings for some methods. It shares all that has been found."""
        return self._with(tuned={**self.tuned, **tuned})

    def seen_by(self, method: str) -> "Inputs":
        """With the method's tuned settings in `config`."""
        return self._with(config=self.config_of(method))

    def _with(self, **fields: Any) -> "Inputs":
        other = dataclasses.replace(self)
        vars(other).update(vars(self) | fields)
        return other

    def config_of(self, method: str) -> ConfigDict:
        if not (own := self.tuned.get(method)):
            return self.config
        if (key := ("config", *own.items())) not in self.remembered:
            self.remembered[key] = make_config(flatten(self.config) | own, is_stored=True)
        return self.remembered[key]

    @property
    def whole_corpus(self) -> Corpus:
        """Before any subset is taken. Evaluators are fitted on this, so they are the same in all cells."""
        return self.library.corpus(*self._data)

    @functools.cached_property
    def corpus(self) -> Corpus:
        data = self.config.data
        corpus = self.whole_corpus.first(data.max_items) if data.max_items else self.whole_corpus
        corpus, count = corpus.train_fraction(data.train_fraction, self.config.seed), self.config.adapt.annotations
        corpus = corpus.per_annotator(data.per_annotator, self.config.seed, data.annotators)
        return corpus.limited(data.annotators, count, self.config.seed) if count else corpus

    @functools.cached_property
    def pool(self) -> Corpus:
        """What one model for everyone learns from. Newcomers have not arrived yet."""
        if not self.config.adapt.annotations:
            return self.corpus
        newcomers = set(self.annotators)
        splits = {split: keeping(own, lambda _, n: n not in newcomers) for split, own in self.corpus.splits.items()}
        return dataclasses.replace(self.corpus, splits=splits)

    @functools.cached_property
    def regulars(self) -> Corpus:
        """The pool, without those who have fewer than `data.min_annotations` in all of the training split."""
        return self._of_regulars(self.pool)

    def _of_regulars(self, corpus: Corpus) -> Corpus:
        written, least = self.whole_corpus.annotations_written, self.config.data.min_annotations
        if least <= 1:
            return corpus
        splits = {split: keeping(own, lambda _, n: written[n] >= least) for split, own in corpus.splits.items()}
        return dataclasses.replace(corpus, splits=splits)

    @functools.cached_property
    def splits(self) -> dict[str, Items]:
        return {split: Items(items) for split, items in self.corpus.splits.items()}

    @functools.cached_property
    def judged_splits(self) -> dict[str, Items]:
        """What evaluators are fitted on: all that those with `data.min_annotations` wrote."""
        return {split: Items(items) for split, items in self._of_regulars(self.whole_corpus).splits.items()}

    @functools.cached_property
    def swaps(self) -> Swaps | None:
        return Swaps.read(self.config.fairness.swaps) if self.config.fairness.swaps else None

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
        capo, rule = self.config.capo, registry.bound("contrast", self.config.capo.contrast, self.config)
        limits = capo.tolerance if capo.contrast == "near" else 0, capo.max_contrasts
        return ContrastPolicy(self.corpus.task, capo.contrast, *limits, self.config.seed, rule, capo.contrast_source)

    @functools.cached_property
    def model(self) -> Model:
        return Model.of(self.config, self.library.source(*self._name))

    @functools.cached_property
    def language_model(self) -> LanguageModel:
        if self.origin:
            return self.origin.language_model
        return LanguageModel(self.model, self.library.codec(self._name, self._data, codec_options(self.config)))

    @property
    def encoder(self) -> Model:
        """Of the label models."""
        if self.config.encoder.name or not self.library.source(*self._name).is_encoder:
            return self.library.encoder(self.config.encoder.name or DEFAULT_ENCODER)
        return self.library.encoder(*self._name)

    def held_out(self, split: str, annotator: str = EVERYONE) -> Items:
        if (key := ("held out", split)) not in self.remembered:
            self.remembered[key] = by_owner(self.scored(self.corpus, split))
        return self.remembered[key].get(annotator, Items())

    def scored(self, corpus: Corpus, split: str) -> Sequence[Item]:
        """Of a held-out split of the cell's corpus, or of a part of that corpus."""
        config, first = self.config, slice(self.config.eval.max_items or None)
        theirs = corpus.splits[split][first]
        if not config.eval.per_annotator:
            return theirs
        ours, written = self.corpus.splits[split][first], self.whole_corpus.annotations_written
        targets = [name for name in self.annotators if written[name] >= config.data.min_annotations]
        drawn = covering(ours, targets, config.eval.per_annotator, config.data.split_seed)
        return [item for item in theirs if item.id in drawn]

    @functools.cached_property
    def _name(self) -> tuple[str, str]:
        return self.config.model.name, self.config.model.revision

    @functools.cached_property
    def _data(self) -> tuple:
        data = self.config.data
        splitting = data.fold, data.folds, self.config.eval.source
        return data.source, ReadOptions.of(data), *splitting, data.order, self.config.capo.contrast_source


def by_owner(items: Any) -> dict[str, Items]:
    """Each annotator's items, and everyone's."""
    return {name: Items(own) for name, own in crowds.by_annotator(items).items()} | {EVERYONE: Items(items)}


def once_a_cell(function: Function) -> Function:
    """For a method's function of (self, cell, ...), which others ask again and again. A method holds no state."""
    return _once(function, lambda cell: repr(cell.tuned))


def once_for_the_data(function: Function) -> Function:
    """The same, for one that reads none of the package's settings which can be tuned. It may read a user's."""
    return _once(function, lambda cell: repr([e for own in cell.tuned.values() for e in own.items() if e[0] in ADDED]))


def _once(function: Function, version: Callable[[Inputs], str]) -> Function:
    @functools.wraps(function)
    def remembering(method: Any, cell: Inputs, *arguments: Any) -> Any:
        if (key := (function, method, version(cell), *arguments)) not in cell.remembered:
            cell.remembered[key] = function(method, cell, *arguments)
        return cell.remembered[key]

    return cast(Function, remembering)


def _training_text(corpus: Corpus) -> Iterator[str]:
    for item in corpus.splits["train"]:
        yield corpus.task.prompt(item.inputs)
        yield from (corpus.task.response(a.label, a.explanation) for a in item.annotations)
