"""The TFDS builder through which named data sets and users' files go. It writes ArrayRecord, with no TensorFlow."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import filelock
import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from capo_jax import storage
from capo_jax.data import demo, given, public
from capo_jax.data.corpus import SPLITS, Annotation, Corpus, Item
from capo_jax.data.files import reading
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown

NAMES = ("demo", *public.DATA_SETS)

_BLOCK = 1024  # Items in a TFDS example. With one each, a large corpus would take minutes to write.


class CapoAnnotations(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Items with each annotator's label and explanation. An example is a block of items, in columns."""

    # Prepared data is reused by version: raise it when a reader changes.
    VERSION: ClassVar = tfds.core.Version("5.0.0")

    def __init__(self, source: str, options: ReadOptions, needs_contrasts: bool) -> None:
        self._source, self._options, self._needs_contrasts = source, options, needs_contrasts
        self._files = [] if source in NAMES else reading.find_files(given.place(source), options)
        contents = [(str(path), *about, _file_hash(path)) for path, *about in self._files]
        key = storage.digest([contents, dataclasses.asdict(options), needs_contrasts]) if contents else source
        self.folder = storage.cache_folder("tfds") / key
        super().__init__(data_dir=self.folder, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        texts = ("id", "inputs", *Annotation._fields)
        features = {name: tfds.features.Tensor(shape=(None,), dtype=np.str_) for name in texts}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(
                features | {"count": tfds.features.Tensor(shape=(None,), dtype=np.int32)}
            ),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _read(self) -> Corpus:
        if self._source == "demo":
            return Corpus("demo", demo.TASK, {split: tuple(demo.generate_items(split)) for split in SPLITS})
        if self._source in public.DATA_SETS:
            return public.DATA_SETS[self._source].read(self._source)
        return reading.collect(self._files, self._options).corpus(self._source, self._needs_contrasts)

    def _split_generators(self, dl_manager: object) -> dict[str, Iterator[tuple[int, Any]]]:
        corpus = self._read()
        names = list(next(item for items in corpus.splits.values() for item in items).inputs)
        self.info.metadata.update(
            task=dataclasses.asdict(corpus.task), inputs=names, traits=corpus.traits, notes=corpus.notes
        )
        return {split: self._generate_examples(items) for split, items in corpus.splits.items() if items}

    def _generate_examples(self, items: Sequence[Item]) -> Iterator[tuple[int, Any]]:
        for start in range(0, len(items), _BLOCK):
            block = items[start : start + _BLOCK]
            fields = zip(*(annotation for item in block for annotation in item.annotations), strict=True)
            texts = {"id": [item.id for item in block], "inputs": [t for item in block for t in item.inputs.values()]}
            texts |= zip(Annotation._fields, map(list, fields), strict=True)
            columns = {name: np.array(column, object) for name, column in texts.items()}
            yield start, columns | {"count": np.array([len(item.annotations) for item in block], np.int32)}

    def corpus(self) -> Corpus:
        about = self.info.metadata
        blocks = {split: self.as_data_source(split) if split in self.info.splits else () for split in SPLITS}
        splits = {
            split: tuple(i for block in own for i in _items(block, about["inputs"])) for split, own in blocks.items()
        }
        return Corpus(self._source, Task.from_record(about["task"]), splits, about["traits"], about["notes"])


def load_corpus(source: str, options: ReadOptions | None = None, needs_contrasts: bool = True) -> Corpus:
    """A data set by name, or a file or a folder. It is prepared in the cache on first use.

    With `needs_contrasts`, a file in which no item has two annotators is taken to be misread.
    """
    options = options or ReadOptions()
    if source in NAMES and (keys := [k for k, v in vars(options.for_files()).items() if v != vars(ReadOptions())[k]]):
        raise CapoError(f"data.{keys[0]} is for reading files, and {source} is a named data set.")
    if source not in NAMES and not ({"/", "."} & set(source) or (source and os.path.exists(source))):
        raise CapoError(f"There is no file or folder {source!r}. {unknown('data set', source, NAMES)}")
    tfds.disable_progress_bar()
    # TFDS reports on standard output, which is for results.
    with contextlib.redirect_stdout(io.StringIO()), _collector_paused():
        corpus = _prepared(functools.partial(CapoAnnotations, source, options.for_files(), needs_contrasts))
    if source in NAMES and _holds_annotations(source):
        warning = f"This is the built-in data set {source}. To read the {source} in this folder, write ./{source}."
        warnings = [warning, *corpus.notes.get("warnings", [])]
        corpus = dataclasses.replace(corpus, notes={**corpus.notes, "warnings": warnings})
    return corpus.prompted(options.instruction, options.template).without(options.exclude)


def _prepared(new_builder: Callable[[], CapoAnnotations]) -> Corpus:
    builder = new_builder()
    if not builder.is_prepared():  # What is prepared needs no lock, and so no leave to write.
        try:
            with filelock.FileLock(f"{builder.folder}.lock"):
                builder = new_builder()  # Another worker may have just prepared it.
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        except (OSError, RuntimeError) as error:  # ArrayRecord raises the second.
            raise storage.unusable_cache(builder.folder.parent, error) from error
    return builder.corpus()


def _holds_annotations(path: str) -> bool:
    """A work directory is often named after its data set, and holds none."""
    files = [name for _, _, names in itertools.islice(os.walk(path), 4) for name in names]
    is_workdir = any(os.path.exists(f"{path}/{name}") for name in ("sweep.json", "cells"))
    return os.path.isfile(path) or (not is_workdir and any(name.endswith(reading.SUFFIXES) for name in files))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes millions of tuples and no cycles, and Python would search them for cycles again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _file_hash(path: epath.Path) -> str:
    return hashlib.sha256(storage.read_bytes(path)).hexdigest()


def _items(block: Mapping[str, Any], input_names: Sequence[str]) -> Iterator[Item]:
    def texts(name: str) -> Iterator[str]:
        decoded = map(bytes.decode, block[name])
        return map(sys.intern, decoded) if name in ("annotator", "label") else decoded

    annotations, inputs = map(Annotation, *map(texts, Annotation._fields)), texts("inputs")
    for item_id, count in zip(texts("id"), block["count"].tolist(), strict=True):
        yield Item(item_id, dict(zip(input_names, inputs, strict=False)), tuple(itertools.islice(annotations, count)))
