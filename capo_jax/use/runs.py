"""`open_run`: a work directory's results and trained models, for a script or a notebook."""

import functools
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from capo_jax.data import given
from capo_jax.report import laws, page
from capo_jax.report.comparisons import compare
from capo_jax.report.ladders import findings_of
from capo_jax.storage import Record
from capo_jax.sweeps import publishing
from capo_jax.use import adapting, exporting, requests
from capo_jax.use.trained import TrainedCell
from capo_jax.workdir import details
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results


class Run:
    """Of a whole work directory, or of one cell. The model is loaded once, when it is first asked."""

    def __init__(self, workdir: epath.PathLike, cell: int | None = None, allow_stale: bool = False) -> None:
        self._workdir, self._index, self._allow_stale = Workdir.open(workdir), cell, allow_stale
        self._cells = None if cell is None else [self._workdir.cell(cell)]

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """results.csv, with a column for each setting that the sweep varies."""
        return self._own(self._tables.totals)

    @functools.cached_property
    def comparisons(self) -> pd.DataFrame:
        """comparisons.csv. A cell's are its own, and not pooled over seeds."""
        return compare(self._tables, [self._cells] if self._cells else None)

    @functools.cached_property
    def settings(self) -> pd.DataFrame:
        """A row for each cell, and a column for each config key. `tuning` has the values that a search chose."""
        return pd.DataFrame({"cell": cell.number, **cell.settings} for cell in self._chosen)

    @functools.cached_property
    def tuning(self) -> pd.DataFrame:
        """tuning.csv: a row for each key of each trial."""
        return self._own(self._tables.tuning)

    @functools.cached_property
    def laws(self) -> pd.DataFrame:
        """laws.csv, which is of the whole folder: a row for each method and loss."""
        fitted = (series for findings in findings_of(self._tables) for series in laws.fit(findings))
        return pd.DataFrame(row for series in fitted for row in laws.law_rows(series))

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each training step of each method and annotator. `dev_nll` is NaN where it was not measured."""
        return self._frame(row for cell in self._chosen for row in details.curves(cell))

    @functools.cached_property
    def generations(self) -> pd.DataFrame:
        """A row for each generated text, beside the annotator's own answer. Sample 0 is the greedy text."""
        return self._frame(row for cell in self._chosen for row in details.generations(cell))

    def report(self, predict: Iterable[float] = (), select: str = "") -> str:
        """As `capo report`, of the whole folder. Returns its opening sentences, and its path."""
        path, sentences, _ = page.write_report(publishing.publish(self._workdir), select, laws.predicted_sizes(predict))
        return "\n\n".join([*sentences, f"The report is {path}"])

    def export(
        self, annotator: str, out: str | pathlib.Path, method: str = "capo", merge: bool = False
    ) -> pathlib.Path:
        """As `capo export`: a PEFT adapter, or with `merge` a whole model. Returns the folder."""
        folder = pathlib.Path(out).expanduser().absolute()
        exporting.export_model(self._trained, annotator, method, folder, merge)
        return folder

    def generate(
        self,
        items: Iterable[Mapping[str, Any]] | pd.DataFrame,
        annotator: str,
        method: str = "capo",
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[dict[str, Any]]:
        """For each item's inputs, what `capo generate` prints."""
        items = given.records(items) if isinstance(items, pd.DataFrame) else items
        lines = {f"items[{index}]": item for index, item in enumerate(items)}
        return requests.generate(self._trained, lines, annotator, method, temperature, seed)

    def adapt(
        self,
        annotations: Any,
        annotator: str,
        workdir: epath.PathLike,
        method: str = "",
        overrides: Mapping[str, Any] | None = None,
    ) -> "Run":
        """As `capo adapt`, on anything that `data.source` takes. Returns the new run."""
        source = given.source_of(annotations)
        _, cell = adapting.adapt(self._trained, annotator, source, workdir, method, overrides or {})
        return Run(workdir, cell.number)

    def score(
        self, prompt: str | Mapping[str, Any], responses: Sequence[str], annotator: str, method: str = "capo"
    ) -> list[float]:
        """Each response's log-probability, with no EOS. `prompt` is plain text, or an item's inputs."""
        trained = self._trained
        if isinstance(prompt, Mapping):
            ids = trained.codec.prompt(requests.inputs_of(prompt, "prompt", trained.task.input_names)).ids
        else:
            ids = requests.encode(trained.codec.tokenizer, requests.text_of(prompt, "score", "prompt"), True)
        runner, tokenizer = trained.runner(annotator, method), trained.codec.tokenizer
        group = requests.response_group(trained.backbone, tokenizer, ids + runner.cue * bool(ids), responses, "score")
        return runner.score([group])[0]

    def _own(self, rows: pd.DataFrame) -> pd.DataFrame:
        return self._tables.with_settings(rows[rows.cell.isin([c.number for c in self._chosen])]).reset_index(drop=True)

    def _frame(self, rows: Iterable[Record]) -> pd.DataFrame:
        found = list(rows)
        return self._own(pd.DataFrame(found, columns=None if found else ["cell", "method", "annotator"]))

    @property
    def _chosen(self) -> Sequence[Cell]:
        return self._cells or self._workdir.cells

    @functools.cached_property
    def _tables(self) -> Results:
        return Results.read(self._workdir)

    @functools.cached_property
    def _trained(self) -> TrainedCell:
        return TrainedCell(self._workdir.root, self._index).fresh(self._allow_stale)


def open_run(workdir: epath.PathLike, cell: int | None = None, allow_stale: bool = False) -> Run:
    """A finished run or sweep, or one cell of it. A sweep's models need `cell`."""
    return Run(workdir, cell, allow_stale)
