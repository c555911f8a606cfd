"""What label models read: items as an encoder's stored features, or as its tokens."""

import io
from collections.abc import Sequence
from typing import Self

import numpy as np

from capo_jax import storage
from capo_jax.console import warn_once
from capo_jax.data.corpus import NEW, Item
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import Model
from capo_jax.methods.inputs import Inputs, Items
from capo_jax.models import embedder
from capo_jax.models.embedder import Text
from capo_jax.models.sources import ENCODERS
from capo_jax.models.transformer import bucket, check_bounds
from capo_jax.rivals import blocks
from capo_jax.rivals.blocks import Block, Panel
from capo_jax.steps.step import Step, Value
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training import hosts

_FEATURES_FILE = "features.npz"


class Reader(Value):
    """An encoder, and how it is given an item."""

    encoder: Model
    task: Task
    max_tokens: int
    pair: bool
    fine_tunes: bool

    @property
    def title(self) -> str:
        return f"{self.encoder.source.name}, {'fine-tuned' if self.fine_tunes else 'frozen'}"

    @property
    def limit(self) -> int:
        return min(self.max_tokens, self.encoder.source.build(ENCODERS).arch.max_positions)

    def texts(self, items: Sequence[Item]) -> list[Text]:
        """For each item in turn: a pair, or if frozen each input by itself, or else the whole."""
        names = self.task.input_names
        if self.pair:
            return [tuple(item.inputs[name] for name in names) for item in items]
        if self.fine_tunes:
            return [self.task.show(item.inputs) for item in items]
        return [item.inputs[name] for item in items for name in names]


class Features(Step):
    """A frozen encoder's vectors of the `texts` of `count` items. Its owner is their split."""

    encoder: Model
    max_tokens: int
    texts: tuple[Text, ...]
    count: int

    def group_size(self, context: Context) -> int:
        return 3

    def cost(self, context: Context) -> None:
        return None

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        embed, written = self._embedder(context), io.BytesIO()
        read_before = embed.tokens
        np.savez(written, format_version=storage.FORMAT_VERSION, vectors=self._embed(context))
        attempt.write(_FEATURES_FILE, written.getvalue())
        tokens = embed.tokens - read_before
        return {"tokens": tokens, "flops": 2 * self.encoder.on(context).parameters["non_embedding"] * tokens}

    def vectors(self, context: Context) -> np.ndarray:
        """[items, inputs, width]. Those of a user's new items are not stored."""
        if self.owner == NEW:
            return self._embed(context)
        path = context.store[self].path(_FEATURES_FILE)
        written = storage.read_bytes(path)
        try:
            with np.load(io.BytesIO(written)) as stored:
                version, vectors_NPD = int(stored["format_version"]), stored["vectors"]
        except Exception as error:  # NumPy and zipfile raise many kinds for a damaged file.
            raise storage.damaged(path, f"{path} is damaged: {error}.") from error
        storage.check_version(version, path)
        return vectors_NPD

    def _embedder(self, context: Context) -> embedder.Embedder:
        key = self.encoder, self.max_tokens
        return context.once(key, lambda: embedder.Embedder(self.encoder.source, self.max_tokens))

    def _embed(self, context: Context) -> np.ndarray:
        vectors = self._embedder(context)(self.texts, f"features of {self.owner}", hosts.stop_if_asked)
        return vectors.reshape(self.count, -1, vectors.shape[-1])


class Encoded(Value):
    """The items of one split. `features` are theirs, and last those of train, unless the encoder is fine-tuned."""

    reader: Reader
    panel: Panel
    items: Items
    features: tuple[Features, ...]

    @classmethod
    def of(cls, cell: Inputs, split: str, asked: Items | None = None) -> Self:
        """`asked` are the items of the split NEW."""
        if (key := ("encoded", split)) in cell.remembered and not asked:
            return cell.remembered[key]
        options, corpus = cell.config.encoder, cell.corpus
        reader = Reader(cell.encoder, corpus.task, options.max_tokens, options.pair, options.learning_rate > 0)
        items = {split: asked or cell.splits[split], "train": cell.splits["train"]}
        features = tuple(
            Features("features", name, cell.encoder, options.max_tokens, tuple(reader.texts(own)), len(own))
            for name, own in items.items()
            if not reader.fine_tunes
        )
        cell.remembered[key] = cls(reader, Panel(corpus.annotators, corpus.traits), items[split], features)
        return cell.remembered[key]

    def table(self, context: Context) -> Block:
        def make() -> Block:
            inputs = self._tokens(context) if self.reader.fine_tunes else self._standardised(context)
            return blocks.tabulate(self.reader.task, self.items, self.panel, *inputs)

        return context.once(self, make)

    def _tokens(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        encoder, limit = self.reader.encoder, self.reader.limit
        encoded = embedder.tokenize(encoder.source.load_tokenizer(), self.reader.texts(self.items), limit)
        tokens_NT, lengths_N = embedder.padded(encoded, len(encoded), min(limit, bucket(max(map(len, encoded)))))
        check_bounds(encoder.on(context).policy.model.arch, tokens_NT, limit)
        return tokens_NT, lengths_N

    def _standardised(self, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """By each feature's mean and spread on train."""
        own_NF, train_NF = (blocks.item_vectors(self.features[index].vectors(context)) for index in (0, -1))
        return (own_NF - train_NF.mean(axis=0)) / (train_NF.std(axis=0) + 1e-4), np.zeros(len(own_NF), np.int32)


def check_encoding(cell: Inputs) -> None:
    if not cell.corpus.splits["dev"]:
        raise CapoError(f"{cell.corpus.name} has no dev items, which label models need. Set data.folds=10.")
    if check_encoding in cell.remembered:
        return
    reader = Encoded.of(cell, "train").reader
    limit = reader.limit  # Reads config.json first, whose errors say more than the tokenizer's.
    tokenizer = reader.encoder.source.load_tokenizer()
    if reader.pair and (count := len(reader.task.input_names)) != 2:
        raise CapoError(f"encoder.pair needs two inputs, and {cell.corpus.name} has {count}.")
    if reader.pair and any(tokenizer("a", "b").get("token_type_ids", ())):
        raise CapoError(f"encoder.pair needs a RoBERTa. {reader.encoder.source.name} marks a pair with segment ids.")
    texts = [text for split in {"train", "dev", *cell.config.eval.splits} for text in reader.texts(cell.splits[split])]
    if cut := sum(len(ids) > limit for ids in embedder.tokenize(tokenizer, texts, limit + 1)):
        warn_once(f"{cut} of {len(texts)} texts lose their end to encoder.max_tokens.")
    cell.remembered[check_encoding] = True
