"""The public data sets that go by name: their tasks, and their pinned files."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence

import pooch
from etils import epath

from capo_jax import storage
from capo_jax.data.corpus import SPLITS, Corpus, Item
from capo_jax.data.files import reading
from capo_jax.data.files.layouts import varierr
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.public_sets import arguments, puns
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError

LEWIDI_URL = "https://raw.githubusercontent.com/Le-Wi-Di/le-wi-di.github.io/45d7b06e4c36b59472d6bdf9281f7f1e395eb0e0"
LIVENLI_URL = "https://raw.githubusercontent.com/njjiang/LiveNLI/d4e889efb717c3c41e4c4097c46a3861a670ca7e"


@dataclasses.dataclass(frozen=True)
class PublicSet:
    """From the LeWiDi shared tasks."""

    task: Task
    stem: str
    checksums: tuple[str, ...]  # SHA-256 of train, dev and test.
    metadata_checksum: str = ""

    def read(self, name: str) -> Corpus:
        pinned = {f"{self.stem}_{split}.json": checksum for split, checksum in zip(SPLITS, self.checksums, strict=True)}
        files = [reading.File(path, split) for path, split in zip(_fetch(pinned), SPLITS, strict=True)]
        if self.metadata_checksum:
            with contextlib.suppress(CapoError):  # Only the audit reads it, and says when there is none.
                (path,) = _fetch({f"{self.stem}_annotators_meta.json": self.metadata_checksum})
                files.append(reading.File(path, is_metadata=True))
        collection = reading.collect(files, ReadOptions())
        collection.task = self.task
        collection.columns.clear()  # Nothing was guessed.
        return collection.corpus(name)


@dataclasses.dataclass(frozen=True)
class LiveNLI:
    """One table with no split. Its votes and highlights stay out of the prompt."""

    task: Task
    checksum: str

    def read(self, name: str) -> Corpus:
        (path,) = _fetch({"LiveNLI/livenli.csv": self.checksum}, {"LiveNLI/livenli.csv": f"{LIVENLI_URL}/livenli.csv"})
        inputs = tuple(self.task.input_names)
        options = ReadOptions("uid", "worker_id", "multilabel", "explanation", input_columns=inputs)
        collection = reading.collect([reading.File(path)], options)
        collection.task = self.task
        collection.columns.clear()
        corpus = collection.corpus(name)
        return dataclasses.replace(corpus, traits={}, notes={**corpus.notes, "warnings": []})  # Nothing was guessed.


@dataclasses.dataclass(frozen=True)
class OwnFormat:
    """One of `public_sets`. `reader` takes the files, in the order of `checksums`, to the splits."""

    task: Task
    checksums: Mapping[str, str]
    urls: Mapping[str, str]
    reader: Callable[[Sequence[epath.Path]], Mapping[str, tuple[Item, ...]]]

    def read(self, name: str) -> Corpus:
        return Corpus(name, self.task, self.reader(_fetch(self.checksums, self.urls)))


def _fetch(checksums: Mapping[str, str], urls: Mapping[str, str] | None = None) -> list[epath.Path]:
    """Each file of a map from relative path to SHA-256: from CAPO_DATA_DIR if it is set, or else through the cache."""
    given = os.environ.get("CAPO_DATA_DIR")
    folder = epath.Path(given or storage.cache_folder("downloads")).expanduser()
    urls = urls or {name: f"{LEWIDI_URL}/{name}" for name in checksums}
    files = "".join(f"\n  $CAPO_DATA_DIR/{name}  from  {urls[name]}" for name in checksums)
    advice = f"Set CAPO_DATA_DIR to a folder that holds these files:{files}"
    for name, checksum in checksums.items():
        path, url = folder / name, urls[name]
        if not given:
            try:
                pooch.retrieve(url, checksum, path.name, path.parent)
            except (OSError, ValueError) as error:
                raise CapoError(f"Cannot download {url}: {str(error).rstrip('.')}. {advice}") from error
        elif not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
            cause = "is not the pinned file (its SHA-256 differs)" if path.exists() else "is missing"
            raise CapoError(f"{path} {cause}. {advice}")
    return [folder / name for name in checksums]


def _yes_or_no(question: str, template: str) -> Task:
    return Task(f"{question} Give the label 1 for yes or 0 for no.", template, ("0", "1"), needs_explanation=False)


DATA_SETS: dict[str, PublicSet | LiveNLI | OwnFormat] = {
    # Weber-Genzel, Peng, de Marneffe and Plank 2024.
    "varierr": PublicSet(
        varierr.TASK,
        "LeWiDi_3-2025/VariErrNLI/VariErrNLI",
        (
            "466a507dec72eb118d528e52aa5a905cb23a4e5acaf7af02062938ea958d1a0d",
            "6d1b5ca80ee4eb79c608de828b386f524cacddc608d0396464c71d728b369efd",
            "872fa56f32a999fd46954cae144528ea7445186cf35ca473fabf6d3eeb43340a",
        ),
        "3cd41a2a8cad537788b5bdf46b2c9dac3731142a6a9704484b60275fa0b2dc66",
    ),
    # MaiNLP, for LeWiDi 2025 (Leonardelli et al.).
    "paraphrase": PublicSet(
        Task(
            "Are the two questions paraphrases? Give a label from -5 (not at all) to 5 (fully) and explain it.",
            "Question 1: {Question1}\nQuestion 2: {Question2}",
            tuple(str(rating) for rating in range(-5, 6)),
            ordinal=True,
        ),
        "LeWiDi_3-2025/Paraphrase/Paraphrase",
        (
            "2ec98bad361732dbb568e4acea339edbbd747299fbd716e99812e4f14042bc53",
            "821f8b142d63c9ccc38cb801fa6ca4cdcfe5049c8bfb151c7d7d3dd025db8e03",
            "5c2396b91ae84edcf64b1b529b8ade83b1fa3a78b4b930cbcf613b917875ae1d",
        ),
        "a5d56635ea516288e26e162cd5599db95b3fa89dad24fee4f6d5a37ec125a0e4",
    ),
    # Jiang, Tan and de Marneffe 2023.
    "livenli": LiveNLI(
        Task(
            "Given the context, is the statement true, false, or could it be either? Give a label and explain it.",
            "Context: {premise}\nStatement: {hypothesis}",
            ("true", "either", "false"),
            multilabel=True,
        ),
        "34d5e6d2cecfe3123c9972a681b4725a0f9cdae95de727a5d4392cc407f9c764",
    ),
    "puns": OwnFormat(puns.TASK, puns.CHECKSUMS, puns.URLS, puns.read),
    "arguments": OwnFormat(arguments.TASK, arguments.CHECKSUMS, arguments.URLS, arguments.read),
    # Almanea and Poesio.
    "armis": PublicSet(
        _yes_or_no("Is the tweet misogynistic or sexist?", "Tweet: {text}"),
        "LeWiDi_2-2023/ArMIS_dataset/ArMIS",
        (
            "549dcd92484fa916e4b8076476fba451cda09b8dca0ba501e70cf5a72c1397f7",
            "482112222496c64a704ea22f710bf184196beee848f5109406e3ca6196502526",
            "95498bb854fe476ee33a88cfecb3b05f26e0e1baef6c1083072a56b61586c06a",
        ),
    ),
    # Cercas Curry et al. 2021.
    "convabuse": PublicSet(
        _yes_or_no(
            "Is the user's last turn abusive?", "Agent: {prev_agent}\nUser: {prev_user}\nAgent: {agent}\nUser: {user}"
        ),
        "LeWiDi_2-2023/ConvAbuse_dataset/ConvAbuse",
        (
            "f68d9c1e234afaf7e582103daac4e0f362da6418be3ff38e6cce76cfa3b674fc",
            "d95f9e740b07076e070ed47a8e010894d7cdbacb3246c89a000c26a17c61a04e",
            "4a88c6cf2530eb3610bd1e9e7291916ad7fdaedc01dca4e68bcc3e846310afd9",
        ),
    ),
    # Akhtar et al. 2021.
    "hs-brexit": PublicSet(
        _yes_or_no("Is the tweet hate speech?", "Tweet: {text}"),
        "LeWiDi_2-2023/HS-Brexit_dataset/HS-Brexit",
        (
            "d204d83c7b1a73f037b3aff36aac61357c08a96f96292a37ac7655eb562d81fb",
            "77c17f95985cbb6db47ffcda637e717a9074f2660e15b5c0c1f9006f50da60a7",
            "24e5e1615818ff6e3b96e50245cfe10636ef8ec0ea51f2c2a60acb68858fd195",
        ),
    ),
    # Leonardelli et al. 2021.
    "md-agreement": PublicSet(
        _yes_or_no("Is the tweet offensive?", "Tweet: {text}"),
        "LeWiDi_2-2023/MD-Agreement_dataset/MD-Agreement",
        (
            "0b100595f7d10fd9b4624c647af2888597472b2dea90643dc788278714f57a6d",
            "b42b6b54015589504de259241e14c17ff605baab4eb146effcb17a95fbfd69f5",
            "a30f185ece8bc99a45ce50e0311593ee1a6882a816c93f6915cabd368f3fad53",
        ),
    ),
}
