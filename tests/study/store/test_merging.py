import json
import shutil

import pytest

from capo_jax import storage
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results
from tests.study.store.lab import TABLES, by_cell, capo, pooled, published, seeds, status, table
from tests.support import read_table


def results_only(workdir, copy):
    copy.mkdir()
    for name in (*TABLES, "temperatures.csv"):
        if (workdir / name).exists():
            shutil.copy(workdir / name, copy)
    return copy


@pytest.fixture
def parts(lab):
    """Two machines' folders, which share the cell of seed 1."""
    lab.sweep(seeds=(0, 1), work=lab.folder / "a")
    lab.sweep(seeds=(1, 2), work=lab.folder / "b")
    return lab.folder / "a", lab.folder / "b"


@pytest.mark.parametrize("whole", [True, False], ids=["work directories", "results only"])
def test_a_merge_gives_the_tables_of_one_sweep(whole, parts, lab):
    parts = parts if whole else [results_only(part, part.with_suffix(".copy")) for part in parts]
    before, out = list(map(published, parts)), lab.folder / "out"
    assert "3 of its 3 cells" in capo("merge", *parts, "--out", out).out
    lab.sweep(seeds=(0, 1, 2))
    assert published(out) == published(lab.work)
    assert list(map(published, parts)) == before
    capo("merge", *parts, out, "--out", out)
    assert "Scoring" not in lab.sweep(seeds=(0, 1, 2), work=out).err
    capo("report", out)
    assert published(out) == published(lab.work)


def test_the_same_cell_with_other_values_stops_the_merge(parts, lab):
    changed = results_only(parts[1], lab.folder / "changed")
    rows = read_table(changed / "results.csv")
    rows[0]["value"] = "0.123"
    storage.write_sheet(
        changed / "results.csv", [*rows[0], "format_version"], [r | {"format_version": 2} for r in rows]
    )
    said = capo("merge", parts[0], changed, "--out", lab.work, status=2).err
    assert f"Cell 1 of {parts[0]} and cell 0 of {changed}" in said
    assert rows[0]["metric"] in said and "0.123" in said
    assert not lab.work.exists()


def test_the_same_settings_on_other_data_stay_apart(lab):
    for version, name in enumerate("ab"):
        lab.write_data(version)
        lab.sweep(work=lab.folder / name)
    said = capo("merge", lab.folder / "a", results_only(lab.folder / "b", lab.folder / "c"), "--out", lab.work).err
    assert pooled(lab.work) == {"0 1", "2 3"}
    assert "Cell 1 is stale" in said


def test_a_cell_that_one_part_left_unfinished_comes_from_another(lab):
    for index, name in enumerate("ab"):
        lab.sweep("--cell", index, seeds=(0, 1, 2), work=lab.folder / name)
    capo("merge", lab.folder / "b", lab.folder / "a", "--out", lab.work)
    assert seeds(lab.work) == {0: 0, 1: 1}
    assert [cell["state"] for cell in status(lab.work)] == ["done", "done", "pending"]


def test_results_that_came_alone_are_not_made_again_where_that_cell_was_once_dropped(lab):
    lab.sweep()
    copy = results_only(lab.work, lab.folder / "copy")
    lab.sweep("--config.seed=0", "--replace")
    shutil.rmtree(lab.work / "stages")
    capo("merge", copy, "--out", lab.work)
    assert "Scoring" not in lab.sweep("--config.seed=1").err


def test_a_folder_that_is_no_work_directory_is_named(lab):
    assert f"{lab.folder} is not a work directory" in capo("merge", lab.folder, "--out", lab.work, status=2).err


def test_curves_over_temperatures_get_a_table_that_a_merge_carries(lab):
    lab.sweep()
    assert not (lab.work / "temperatures.csv").exists()
    path = (
        lab.work / json.loads((lab.work / "cells" / status(lab.work)[1]["id"] / "cell.json").read_text())["scores"][1]
    )
    point = {"method": "sft", "annotator": "=A", "split": "dev", "item": "007", "temperature": 0.5}
    point |= {"attribution": 0.75, "nll": 1.5, "tokens": 9}
    storage.write_json(path, storage.read_json(path) | {"curves": [point]})
    capo("report", lab.work)
    out = lab.folder / "out"
    capo("merge", results_only(lab.work, lab.folder / "copy"), "--out", out)
    assert table(out, "temperatures.csv")[0]["annotator"] == "'=A"
    assert Results.read(Workdir.open(out)).temperatures.to_dict("records") == [{"cell": 1, **point}]


def test_a_merged_folder_has_the_models(finished_run, tmp_path):
    items, out = tmp_path / "items.jsonl", tmp_path / "out"
    items.write_text('{"review": "The soup was awful."}\n')
    capo("merge", finished_run[0], "--out", out)
    assert by_cell(out) == by_cell(finished_run[0])
    merged, original = (
        capo("generate", at, "--annotator", "Ann1", "--input", items).out for at in (out, finished_run[0])
    )
    assert merged == original != ""
    assert "Loading" not in capo(*finished_run[1], "--workdir", out).err
