"""What label models read: an encoder, and the items as its stored features or its tokens."""

import dataclasses
import functools
import io
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data.corpus import NEW, Corpus
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import Backbone, find_source
from capo_jax.models import embedder, tokenizer
from capo_jax.models.embedder import Text
from capo_jax.models.transformer import bucket, check_bounds
from capo_jax.rivals import blocks
from capo_jax.rivals.blocks import Block, Panel
from capo_jax.rivals.passport import Passport
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.workdir.stages import Attempt, Job, Stage

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
_FEATURES_FILE = "features.npz"


@dataclasses.dataclass(frozen=True)
class LabelInputs:
    """`probabilities` keeps those of each model's members, by split, for the methods that share the model."""

    config: ConfigDict
    corpus: Corpus
    workdir: epath.Path
    probabilities: dict[str, dict[str, np.ndarray]] = dataclasses.field(default_factory=dict)
    _tables: dict[str, Block] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def encoder(self) -> Backbone:
        source = find_source(self.config.model.name, self.config.model.revision, self.workdir)
        if self.config.encoder.name or not source.is_encoder:
            source = find_source(self.config.encoder.name or DEFAULT_ENCODER, workdir=self.workdir)
        return Backbone(self.config, source, is_encoder=True)

    @property
    def fine_tunes(self) -> bool:
        return self.config.encoder.learning_rate > 0

    @functools.cached_property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(["train", "dev", *self.config.eval.splits]))

    @functools.cached_property
    def panel(self) -> Panel:
        return Panel(self.corpus.annotators, self.corpus.traits)

    @property
    def description(self) -> str:
        return f"{self.encoder.source.name}, {'fine-tuned' if self.fine_tunes else 'frozen'}"

    @functools.cached_property
    def checked(self) -> bool:
        """Cached, so that it warns once for all models."""
        if not self.corpus.splits["dev"]:
            raise CapoError(f"{self.corpus.name} has no dev items, which label models need. Set data.folds=10.")
        texts = [text for split in self.splits for own in self.texts(split) for text in own]
        limit = self._limit  # Reads config.json first, whose errors say more than the tokenizer's.
        if self.config.encoder.pair and (count := len(self.corpus.task.input_names)) != 2:
            raise CapoError(f"encoder.pair needs two inputs, and {self.corpus.name} has {count}.")
        if self.config.encoder.pair and any(self._tokenizer("a", "b").get("token_type_ids", ())):
            raise CapoError(f"encoder.pair needs a RoBERTa. {self.encoder.source.name} marks a pair with segment ids.")
        if cut := sum(len(ids) > limit for ids in embedder.tokenize(self._tokenizer, texts, limit + 1)):
            log.warning("%d of %d texts lose their end to encoder.max_tokens.", cut, len(texts))
        return True

    @functools.cached_property
    def passport(self) -> Passport:
        return Passport.of(self.corpus.task, self.table("train"), **self.config.passport)

    def texts(self, split: str) -> list[list[Text]]:
        """For each item, what the encoder reads: a pair, or if frozen each input by itself, or else the whole."""
        task, items = self.corpus.task, self.corpus.splits[split]
        if self.config.encoder.pair:
            return [[tuple(item.inputs[name] for name in task.input_names)] for item in items]
        return [
            [task.show(item.inputs)] if self.fine_tunes else [item.inputs[name] for name in task.input_names]
            for item in items
        ]

    def table(self, split: str) -> Block:
        """All of a split's items. Stored features must be ready."""
        if split not in self._tables:
            inputs = self._tokens(split) if self.fine_tunes else self._features(split)
            self._tables[split] = blocks.tabulate(self.corpus.task, self.corpus.splits[split], self.panel, *inputs)
        return self._tables[split]

    @functools.cached_property
    def feature_stages(self) -> dict[str, Stage]:
        """By split. A fine-tuned encoder has none."""
        texts = {} if self.fine_tunes else {split: storage.digest(self.texts(split)) for split in self.splits}
        inputs = {split: {"encoder": self.encoder_identity, "texts": own} for split, own in texts.items()}
        return {split: Stage(self.workdir, "features", "features", own) for split, own in inputs.items()}

    @property
    def feature_jobs(self) -> list[Job]:
        return [Job.of(stage, functools.partial(self._store, split)) for split, stage in self.feature_stages.items()]

    @functools.cached_property
    def encoder_identity(self) -> list:
        source, architecture = self.encoder.source, self.encoder.policy.model.arch.fingerprint
        unused = source.load_tokenizer()  # One that has cut a text keeps the limit.
        return [architecture, source.fingerprint, tokenizer.fingerprint(unused), self.config.encoder.max_tokens]

    @functools.cached_property
    def _embedder(self) -> embedder.Embedder:
        return embedder.Embedder(self.encoder.source, self.config.encoder.max_tokens)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self.encoder.source.load_tokenizer()

    @property
    def _limit(self) -> int:
        return min(self.config.encoder.max_tokens, self.encoder.policy.model.arch.max_positions)

    def _tokens(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        arch, limit = self.encoder.policy.model.arch, self._limit
        encoded = embedder.tokenize(self._tokenizer, [text for (text,) in self.texts(split)], limit)
        tokens_NT, lengths_N = embedder.padded(encoded, len(encoded), min(limit, bucket(max(map(len, encoded)))))
        check_bounds(arch, tokens_NT, limit)
        return tokens_NT, lengths_N

    def _features(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Each is standardised by its mean and spread on train."""
        train_NF, own_NF = (
            blocks.item_vectors(self._vectors(name) if name == NEW else _read_vectors(self.feature_stages[name]))
            for name in ("train", split)
        )
        return (own_NF - train_NF.mean(axis=0)) / (train_NF.std(axis=0) + 1e-4), np.zeros(len(own_NF), np.int32)

    def _vectors(self, split: str) -> np.ndarray:
        """[items, inputs, width]"""
        texts = [text for own in self.texts(split) for text in own]
        vectors = self._embedder(texts, f"features of {split}", hosts.stop_if_asked)
        return vectors.reshape(len(self.corpus.splits[split]), -1, vectors.shape[-1])

    def _store(self, split: str, attempt: Attempt) -> Record:
        read_before = self._embedder.tokens
        written, vectors_NPD = io.BytesIO(), self._vectors(split)
        np.savez(written, format_version=storage.FORMAT_VERSION, vectors=vectors_NPD)
        hosts.on_leader(lambda: storage.write_bytes(attempt.folder / _FEATURES_FILE, written.getvalue()))
        tokens = self._embedder.tokens - read_before
        return {"tokens": tokens, "flops": 2 * self.encoder.parameters["non_embedding"] * tokens}


def _read_vectors(stage: Stage) -> np.ndarray:
    path = stage.output(_FEATURES_FILE)
    written = storage.read_bytes(path)
    try:
        with np.load(io.BytesIO(written)) as stored:
            version, vectors_NPD = int(stored["format_version"]), stored["vectors"]
    except Exception as error:  # NumPy and zipfile raise many kinds for a damaged file.
        raise CapoError(f"{path} is damaged: {error}. Delete {path.parent.parent} to make it again.") from error
    storage.check_version(version, path)
    return vectors_NPD
