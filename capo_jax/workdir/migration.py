"""Reads what earlier releases stored. No other module knows of format 1, which commits 832f63a and 2133d9e wrote.

Its cells keep their results and their models for good. Its steps were named without their code, so none is reused.
"""

import contextlib
import io
import pathlib
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.errors import Damaged
from capo_jax.steps import outputs
from capo_jax.storage import Record

_JOURNAL, _INDEX = "update.zip", "tables.json"
_RELEASE = {"release": "format 1"}
_COUNTS = ("items", "annotations", "annotators", "label_distribution")
# What the keys stood at that its earliest files lack. A key that is in neither has today's default.
_UNSTORED: Record = {"sft.init": "base", "train.keep": "last", "model.chat_template": False, "adapt.epochs": 2.0}


def is_old(fingerprints: Any) -> bool:
    return (fingerprints or {}).items() >= _RELEASE.items()


def published(root: epath.Path, name: str) -> bytes | None:
    """A top-level file, or None. Format 1 first wrote them all to a journal, which a kill could leave behind."""
    try:
        with zipfile.ZipFile(io.BytesIO((root / _JOURNAL).read_bytes())) as journal:
            return journal.read(name) or None
    except (FileNotFoundError, NotADirectoryError, KeyError):
        return storage.read_bytes(root / name) if (root / name).exists() else None
    except zipfile.BadZipFile as error:
        raise Damaged(f"{root / _JOURNAL} is damaged: {error}. Delete it, and run `capo report {root}`.") from error


def tidy(root: epath.Path) -> None:
    """For when the top-level files have been written anew."""
    for name in _JOURNAL, _INDEX:
        storage.remove(root / name)


def settings(stored: Record) -> Record:
    return _UNSTORED | stored


def listing(root: epath.Path, stored: Record) -> Record:
    """The content of a sweep.json. Cells were numbered by their place."""
    if all("number" in entry for entry in stored["cells"]):
        return stored
    cells = [entry | {"number": number} for number, entry in enumerate(stored["cells"])]
    if "is_run" not in stored:  # 832f63a says neither that nor which cells have results.
        stored, cells = stored | {"is_run": len(cells) == 1}, list(_with_results(root, cells))
    for entry in cells:
        entry["settings"] = settings(entry["settings"])
        if entry.get("fingerprints") is not None:
            entry["fingerprints"] |= _RELEASE
    return stored | {"cells": cells}


def record(stored: Record) -> Record:
    """The content of a cell.json. All of a cell's scores were in one file."""
    if not isinstance(stored["scores"], str):
        return stored
    found = _fingerprints(stored) | stored.get("fingerprints", {}) | _RELEASE
    return stored | {"settings": settings(stored["settings"]), "scores": [stored["scores"]], "fingerprints": found}


def markers(root: epath.Path, names: Iterable[str]) -> dict[str, Record]:
    """Of those of a cell's steps that are whole, each with its "role" and "owner". Features came in one order."""
    found, splits = {}, iter(("train", "dev", "test"))
    for name in names:
        title, split = name.rpartition("-")[0], next(splits, "") if name.startswith("features-") else ""
        with contextlib.suppress(Damaged):
            own = outputs.marker(root / "stages" / name)
            inputs = own.get("inputs", {})
            role = f"{inputs['method']} on {inputs['split']}" if "split" in inputs else title
            found[name] = {"role": role, "owner": inputs.get("annotator") or inputs.get("member") or split} | own
    return found


def has_weights(source: Any, stored: str) -> bool:
    """832f63a took the name at the end of all links for a SHA-256, which that of a Xet blob is not."""
    from capo_jax.models import hub, sources

    def of_file(path: pathlib.Path) -> str:
        return path.resolve().name if hub.is_hash(path.resolve().name) else sources.file_hash(path)

    return stored == source.fingerprint or stored == source.hashed(of_file)


def _fingerprints(stored: Record) -> dict[str, str]:
    """Of a cell.json, or of as much of one as is known. That of 832f63a has none of its own."""
    model, receipt = stored.get("model", {}), stored.get("receipt", {})
    found = {f"{split} data": digest for split, digest in stored.get("data", {}).items()}
    for split, about in receipt.get("splits", {}).items():
        found[f"{split} counts"] = storage.digest([about.get(name) for name in _COUNTS])
    found |= {name: about["source"] for name, about in receipt.get("registered", {}).items()}
    if model.get("weights"):
        found["encoder" if model.get("is_encoder") else "weights"] = model["weights"]
    if model.get("dtype") and (stored.get("models") or stored.get("rivals")):
        found["dtype"] = model["dtype"]
    return found


def _with_results(root: epath.Path, cells: list[Record]) -> Iterator[Record]:
    """Gives fingerprints to the cells that the tables have, unless such a cell is known never to have finished."""
    receipts: dict[int, Record] = {}
    with contextlib.suppress(Damaged):
        stored = storage.parse_stored(published(root, "receipt.json") or b"", root / "receipt.json", "cells")
        receipts = {receipt["cell"]: receipt for receipt in stored["cells"]}
    numbers = {*map(int, re.findall(rb"^(\d+),", published(root, "results.csv") or b"", re.M)), *receipts}
    for entry in cells:
        folder, state = root / "cells" / entry["id"], "done"
        with contextlib.suppress(Damaged):
            state = storage.read_json(folder / "status.json", "state")["state"]
        if entry["number"] in numbers and (state == "done" or (folder / "cell.json").exists()):
            entry |= {"fingerprints": _fingerprints({"receipt": receipts.get(entry["number"], {})})}
        yield entry
