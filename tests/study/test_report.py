"""The report's page and the printed table, from simulated results."""

import csv
import html

import pytest

from capo_jax import axis, cli, grid
from capo_jax.report import caveats, figures
from capo_jax.report.page import write_report
from tests import support
from tests.study.simulation import HOSTILE, simulate, sizes


def test_a_sweep_ends_with_a_small_table_a_short_verdict_and_the_reports_path(tmp_path, capsys):
    cells = grid(sizes("f", 1e6, 1e7), axis("seed", [0, 1]))
    simulate(tmp_path, cells, lambda settings, _: (0.3, 0.1)[settings["seed"]])
    assert cli.main(["report", str(tmp_path)]) == 0
    *table, verdict, path = filter(None, capsys.readouterr().out.splitlines())
    assert len(table) == 6 and max(map(len, table)) <= 80
    assert [line.split()[5:7] for line in table[3:5]] == [["0.700", "+0.200"]] * 2  # Over both seeds.
    assert verdict.startswith("On demo (test)") and verdict.count(". ") < 5
    assert path == f"The report is {tmp_path / 'report/index.html'}"
    first_screen = (tmp_path / "report/index.html").read_text().split("<h2>")[0]
    assert verdict in html.unescape(first_screen) and first_screen.count("<img") == 1


def test_a_new_report_leaves_no_figure_or_table_of_an_earlier_one(tmp_path):
    simulate(tmp_path, sizes("f", 1e6), lambda *_: 0.1)
    earlier = [tmp_path / "report" / name for name in ("figures/ablation-capo.beta.png", "tables/receipt-3.csv")]
    for path in (*earlier, mine := tmp_path / "report/figures/for the paper.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("earlier")
    assert cli.main(["report", str(tmp_path)]) == 0
    assert [path.exists() for path in (*earlier, mine, tmp_path / "report/figures/gains.png")] == [
        False,
        False,
        True,
        True,
    ]


def test_methods_in_one_figure_differ_in_colour_and_capo_keeps_its_own():
    methods = ["sft_pooled", "sft", "capo", "sft_shared", "capo_shared", "adapted_pooled", "adapted_shared", "few_shot"]
    colours = figures.palette(methods)
    assert len({colours[method] for method in methods}) == len(methods)
    assert colours["capo"] == figures.palette(["capo"])["capo"]


def test_cuts_dropped_contrasts_and_untuned_sizes_are_said(tmp_path):
    def record(settings):
        cuts = {"capo on train": {"responses_cut": 2, "contrasts_dropped": int(settings["capo.beta"] * 70)}}
        return {"receipt": {"cuts": cuts, "warnings": ["Dev NLL rose."] * (settings["capo.beta"] > 0.1)}}

    cells = grid(sizes("f", 1e6), axis("capo.beta", [0.1, 0.2])) + sizes("f", 1e7)
    findings = simulate(tmp_path, cells, lambda *_: 0.1, record=record)
    untuned, cuts = caveats.notes(findings)
    assert "only one setting ran here: f/10000000.0." in untuned
    assert "2 responses were cut" in cuts and "14 contrasts were dropped" in cuts and "prompts" not in cuts
    assert "Cell 1: Dev NLL rose." in caveats.warnings(findings)


def test_cells_on_other_data_get_a_verdict_of_their_own_and_are_called_stale(tmp_path):
    cells = grid(sizes("f", 1e6), axis("seed", [0, 1]))
    records = [{"fingerprints": {"dev data": version}} for version in ("one", "another")]
    findings = simulate(tmp_path, cells, lambda s, _: (0.3, 0.1)[s["seed"]], record=lambda s: records[s["seed"]])
    path, (latest, earlier), _ = write_report(findings.results)
    assert latest.startswith("On demo (test)") and "+0.100" in latest
    assert earlier.startswith("On demo, stale version 1 (test)") and "+0.300" in earlier
    assert "Cell 0: Stale. Cell 1 ran later" in path.read_text()


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    simulate(folder, sizes("f", 1e6, 1e7), lambda *_: 0.1, annotator=HOSTILE)
    assert cli.main(["report", str(folder)]) == 0
    return folder


def test_users_text_stays_text(hostile_report):
    page = (hostile_report / "report/index.html").read_text()
    assert "<script" not in page
    assert HOSTILE in html.unescape(page)
    for path in hostile_report.rglob("*.csv"):
        with path.open(newline="") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]
    latex = (hostile_report / "report/tables/generations.tex").read_text()
    assert r"\$(x) \$\textbackslash{}frac\$ 50\% \& \_" in latex
    assert (hostile_report / "report/figures/gains.pdf").read_bytes().startswith(b"%PDF")


def test_the_top_level_files_are_enough_to_make_the_figures_again(hostile_report, tmp_path):
    for name in ("sweep.json", "results.csv", "scores.csv"):
        (tmp_path / name).write_bytes((hostile_report / name).read_bytes())
    assert cli.main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report/figures/gains.png").exists()
    assert (tmp_path / "report/tables/gains.csv").read_text() == (
        hostile_report / "report/tables/gains.csv"
    ).read_text()


@pytest.mark.full
def test_a_browser_shows_the_text_and_runs_none_of_it(hostile_report, tmp_path):
    dom = support.in_browser(hostile_report / "report/index.html", tmp_path)
    assert "<title>Scaling report: simulated</title>" in dom
    assert "&lt;script&gt;document.title" in dom
    assert "<script" not in dom


@pytest.mark.full
def test_a_browser_shows_only_the_generations_that_the_menus_choose(hostile_report, tmp_path):
    """A copy of the page is given a script, which makes the choices and writes down the rows that are left."""
    script = """<script>
    for (const [menu, text] of [[0, "f/10000000.0"], [2, "capo"], [3, "no"]])
        [...document.querySelectorAll("select")[menu].options].find(option => option.text == text).selected = true;
    const rows = [...document.querySelectorAll(".filtered tbody tr")];
    document.title = `${rows.length}: ` + rows.filter(row => row.offsetHeight).map(row => row.cells[5].textContent);
    </script></body>"""
    page = (hostile_report / "report/index.html").read_text().replace("Content-Security-Policy", "none")
    (tmp_path / "driven.html").write_text(page.replace("</body>", script))
    assert "<title>12: Garbled by capo</title>" in support.in_browser(tmp_path / "driven.html", tmp_path)
