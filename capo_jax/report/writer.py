"""Adds figures and tables to the report's page, and writes each beside it as a file of its own."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from etils import epath
from matplotlib.figure import Figure

from capo_jax import pages, storage
from capo_jax.storage import Record

_ROWS_SHOWN, _ROWS_FILTERED = 400, 5000
# The files that a report writes. Any other in its folders is the user's.
_OWN_FILE = re.compile(
    r"(answer|gains|trade_off|temperatures|fits|choices|labels|label_differences|receipt|sides|metrics|annotators"
    r"|parameters|flops|ablations?|curves|generations|cuts|cells|crowd|laws|predictions|tuning)(-.+)?\.(png|pdf|csv|tex)"
)


@dataclasses.dataclass(frozen=True)
class Writer:
    """`suffix` tells data sets apart."""

    page: pages.Page
    folder: epath.Path
    suffix: str = ""
    written: set[epath.Path] = dataclasses.field(default_factory=set)

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        png, pdf = pages.render_as(figure, ["png", "pdf"])
        storage.write_bytes(self._path("figures", name, "png"), png)
        storage.write_bytes(self._path("figures", name, "pdf"), pdf)
        self.page.figure(png, caption)

    def table(self, name: str, records: Iterable[Record], folded: str = "", filters: Sequence[str] = ()) -> None:
        if rows := list(records):
            header, cells = list(rows[0]), [list(row.values()) for row in rows]
            storage.write_sheet(sheet := self._path("tables", name, "csv"), header, rows)
            storage.write_text(self._path("tables", name, "tex"), pages.latex_table(header, cells))
            most = _ROWS_FILTERED if filters else _ROWS_SHOWN
            self.page.table(header, cells[:most], folded, filters)
            if len(rows) > most:
                self.page.text(f"Those are the first {most} of {len(rows):,} rows. All are in tables/{sheet.name}.")

    def finish(self) -> epath.Path:
        """Writes the page, and deletes what only an earlier report had."""
        storage.write_text(self.folder / "index.html", self.page.html())
        for path in (path for kind in ("figures", "tables") for path in self.folder.glob(f"{kind}/*")):
            if path not in self.written and _OWN_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        return self.folder / "index.html"

    def _path(self, kind: str, name: str, ending: str) -> epath.Path:
        self.written.add(path := self.folder / kind / f"{name}{self.suffix}.{ending}")
        return path
