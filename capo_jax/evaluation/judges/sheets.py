"""People as judges: a blind sheet to fill in, its key, and the filled sheets read back."""

import itertools
import pathlib
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from capo_jax import seeds, storage
from capo_jax.data.files.formats import sheets, text
from capo_jax.errors import CapoError
from capo_jax.evaluation.judges import judging
from capo_jax.evaluation.judges.judging import Lineup, Trial
from capo_jax.evaluation.metrics import labels
from capo_jax.storage import Record


def write_sheets(lineup: Lineup, trials: Sequence[Trial], folder: pathlib.Path) -> None:
    """`sheet.csv` and `examples.csv` are for the judges. `key.json` is not."""
    for name in ("sheet.csv", "examples.csv", "key.json"):
        if (folder / name).exists():
            raise CapoError(
                f"{folder / name} already exists, and filled sheets may depend on it. Choose another --out."
            )
    shuffled = [trials[index] for index in seeds.generator(lineup.seed, "sheet").permutation(len(trials))]
    # Ids name this very sheet, so that no other key can be used with it.
    stem = storage.digest([shuffled, lineup.letters()])[:4]
    rows = {f"r{stem}-{number}": trial for number, trial in enumerate(shuffled, start=1)}
    shown = ({"id": row, "explanation": trial.explanation} for row, trial in rows.items() if trial.explanation)
    examples = (
        {"writer": w, "example": each} for w, name in lineup.letters().items() for each in lineup.examples[name]
    )
    storage.write_sheet(folder / "sheet.csv", ["id", "explanation", "writer"], shown, for_excel=True)
    storage.write_sheet(folder / "examples.csv", ["writer", "example"], examples, for_excel=True)
    storage.write_json(
        folder / "key.json", {"letters": lineup.letters(), "rows": {r: t._asdict() for r, t in rows.items()}}
    )


def score_sheets(paths: Sequence[pathlib.Path], key_path: pathlib.Path) -> Record:
    """Accuracy over all judges, and their agreement. Blank rows are counted, and not scored."""
    key = storage.read_json(key_path)
    if not {"letters", "rows"} <= key.keys():
        raise CapoError(f"{key_path} is not the key of a sheet.")
    rows = {row: Trial(**trial) for row, trial in key["rows"].items()}
    shown = [row for row, trial in rows.items() if trial.explanation]
    votes = {str(path): read_sheet(path, set(shown), key["letters"]) for path in paths}
    judged: list[tuple[Trial, str | None]] = []
    for own in votes.values():
        # Unparsable outputs count as wrong, for the items that this judge reached.
        reached = {rows[row].item for row in own}
        judged += [
            (t, key["letters"][own[r]] if r in own else None)
            for r, t in rows.items()
            if r in own or (not t.explanation and t.item in reached)
        ]
    kappas = labels.kappa_matrix(votes)[np.triu_indices(len(votes), 1)]
    same = [a[row] == b[row] for a, b in itertools.combinations(votes.values(), 2) for row in a if row in b]
    return {
        "methods": judging.accuracies([trial for trial, _ in judged], [guess for _, guess in judged]),
        "chance": 1 / len(key["letters"]),
        "blank": {path: len(shown) - len(own) for path, own in votes.items()},
        "agreement": {"share": float(np.mean(same)), "kappa": float(np.nanmean(kappas))} if same else None,
    }


def read_sheet(path: pathlib.Path, ids: Collection[str], letters: Collection[str]) -> dict[str, str]:
    """The letter in each filled row, however a spreadsheet saved the file."""

    def is_header(cells: Iterable[str]) -> bool:
        return {"id", "writer"} <= {cell.strip().lower() for cell in cells}

    # Only ids and letters are read, and they are the same in every code page.
    table = sheets.read_delimited(text.read_text(path, errors="replace"), path, is_header)
    columns = {name.lower(): cells for name, cells in table.columns.items()}
    if not is_header(columns):
        raise CapoError(f"{path} has no header with the columns id and writer. Save the sheet as CSV.")

    answers: dict[str, str] = {}
    for number, row_id, writer in zip(table.numbers, map(str.lower, columns["id"]), columns["writer"], strict=True):
        letter = writer.upper().removeprefix("WRITER").strip()
        if not letter:
            continue
        if row_id not in ids:
            raise CapoError(f"{path}, row {number}: the key has no id {row_id!r}. Is it the key of this sheet?")
        if letter not in letters:
            raise CapoError(f"{path}, row {number}: the writer is {writer!r}, not one of {', '.join(letters)}.")
        if answers.setdefault(row_id, letter) != letter:
            raise CapoError(f"{path}, row {number}: {row_id} already has the writer {answers[row_id]}.")
    if not answers:
        raise CapoError(f"{path}: no row has a writer filled in.")
    return answers
