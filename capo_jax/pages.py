"""Self-contained HTML pages of text, tables and figures. All that goes in is escaped."""

import base64
import contextlib
import dataclasses
import functools
import io
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from capo_jax import storage
from capo_jax.console import log, warn_once

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#6a3d9a", "#8c6d31", "#b5bd00")

_FONT = "DejaVu Sans"  # It comes with matplotlib.
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # Or each drawing measures every tick to place the title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}"}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"} | {c: f"\\{c}" for c in "&%$#_{}"}


class Section(NamedTuple):
    """A finding, for the terminal and for a page. `more` are rows that the page folds away under `more_title`."""

    title: str
    verdict: str
    note: str
    header: Sequence[str]
    rows: list[list[Any]]
    more_title: str = ""
    more: Sequence[list[Any]] = ()


@dataclasses.dataclass
class Page:
    title: str
    blocks: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def heading(self, text: str) -> None:
        self.blocks.append({"kind": "heading", "text": text})

    def text(self, text: str, style: str = "") -> None:
        """`style` is "lead", "warning" or nothing."""
        self.blocks.append({"kind": "text", "text": text, "style": style})

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[Any]], folded: str = "", filters: Sequence[str] = ()
    ) -> None:
        """With `folded`, the table hides behind that summary. Each column in `filters` gets a menu of its values."""
        cells = [[(show(cell), isinstance(cell, int | float)) for cell in row] for row in rows]
        columns = {name: [row[header.index(name)][0] for row in cells] for name in filters}
        menus = {name: list(dict.fromkeys(values)) for name, values in columns.items()}
        places = [[menus[name].index(columns[name][index]) for name in menus] for index in range(len(cells))]
        block = {"header": header, "rows": cells, "folded": folded, "menus": menus, "places": places}
        self.blocks.append({"kind": "table", **block})

    def figure(self, png: bytes, caption: str, folded: bool = False) -> None:
        self.blocks.append({"kind": "figure", "png": base64.b64encode(png).decode(), "text": caption, "folded": folded})

    def section(self, section: Section) -> None:
        self.heading(section.title)
        if section.verdict:
            self.text(section.verdict, "lead")
        self.text(section.note)
        if section.rows:
            self.table(section.header, section.rows)
        if section.more:
            self.table(section.header, section.more, section.more_title)

    def write(self, path: str) -> None:
        storage.write_text(path, self.html())
        log.info("The page is %s", path)

    def html(self) -> str:
        loader = jinja2.PackageLoader("capo_jax", "templates")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return environment.get_template("page.html").render(title=self.title, blocks=self.blocks)


def show(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def latex_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """A tabular for the booktabs package."""

    def line(cells: Iterable[Any]) -> str:
        return " & ".join(re.sub(r"[^\w ]|_", lambda m: _LATEX.get(m[0], m[0]), show(c)) for c in cells) + r" \\"

    columns = "".join("r" if isinstance(cell, int | float) else "l" for cell in (rows[0] if rows else header))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(header), r"\midrule", *map(line, rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


@contextlib.contextmanager
def plotting() -> Iterator[None]:
    """Make and render figures inside this."""
    with matplotlib.rc_context(_STYLE):
        yield


def panels(count: int, columns: int = 4, size: tuple[float, float] = (2.9, 2.4)) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(size[0] * columns, 5.5), size[1] * rows + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def add_legend(figure: Figure) -> None:
    """One legend for all panels, beneath them."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        columns = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * max(map(len, entries)))))
        place: Any = "outside lower center" if figure.get_constrained_layout() else "lower center"
        figure.legend(list(entries.values()), list(entries), loc=place, ncols=min(len(entries), columns))


def render(figure: Figure) -> bytes:
    return render_as(figure, ["png"])[0]


def render_as(figure: Figure, file_formats: Sequence[str]) -> list[bytes]:
    """Its fonts and layout are slow to find, and are found once for all formats."""
    contents = [io.BytesIO() for _ in file_formats]
    ticks = [label for axes in figure.axes for label in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    for text in (*ticks, *figure.findobj(Text)):
        if not text.get_text().isascii():  # matplotlib takes each character from the first font that has it.
            text.set_fontfamily([_FONT, *sorted(set(map(_font_with, text.get_text())) - {_FONT})])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure.set_dpi(130)
        if layout := figure.get_layout_engine():
            layout.execute(figure)
            figure.set_layout_engine(None)  # With any engine, even "none", saving draws the figure twice.
        for content, kind in zip(contents, file_formats, strict=True):
            figure.savefig(content, format=kind, dpi=130, metadata={"CreationDate": None} if kind == "pdf" else None)
    return [content.getvalue() for content in contents]


@functools.cache
def _font_with(character: str) -> str:
    installed = [font for font in font_manager.fontManager.ttflist if not font.name.startswith("Last Resort")]
    for font in sorted(installed, key=lambda font: (font.name != _FONT, font.name)):
        if os.path.exists(font.fname) and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    if character.isprintable():
        warn_once(
            "No installed font has some characters of a name, so figures show boxes. Install one, such as Noto's "
            f"(Debian's fonts-noto-core and fonts-noto-cjk), and delete {matplotlib.get_cachedir()}/fontlist-*.json."
        )
    return _FONT
