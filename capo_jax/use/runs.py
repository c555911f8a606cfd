"""`open_run`: a work directory's results and trained models, for a script or a notebook."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from capo_jax.data import given
from capo_jax.report.comparisons import compare
from capo_jax.use import adapting, requests
from capo_jax.use.trained import TrainedCell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results


class Run:
    """Of a whole work directory, or of one cell. The model is loaded once, when it is first asked."""

    def __init__(self, workdir: epath.PathLike, cell: int | None = None, allow_stale: bool = False) -> None:
        self._workdir, self._index, self._allow_stale = Workdir.open(workdir), cell, allow_stale
        self._cells = None if cell is None else [self._workdir.cell(cell)]

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """results.csv."""
        totals = self._tables.totals
        return totals[totals.cell == self._index].reset_index(drop=True) if self._cells else totals

    @functools.cached_property
    def comparisons(self) -> pd.DataFrame:
        """comparisons.csv. A cell's are its own, and not pooled over seeds."""
        return compare(self._tables, [self._cells] if self._cells else None)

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

    @functools.cached_property
    def _tables(self) -> Results:
        return Results.read(self._workdir)

    @functools.cached_property
    def _trained(self) -> TrainedCell:
        return TrainedCell(self._workdir.root, self._index).fresh(self._allow_stale)


def open_run(workdir: epath.PathLike, cell: int | None = None, allow_stale: bool = False) -> Run:
    return Run(workdir, cell, allow_stale)
