"""What one command after another does to the results of a folder."""

import json
import pathlib
import shutil

import pytest

import capo_jax
from capo_jax import storage
from tests.study.store.lab import by_cell, capo, pooled, published, seeds, status

RELEASED = pathlib.Path(__file__).parents[2] / "release/0.1.0/sweep.tar.xz"


def stages(workdir):
    return {path: path.stat().st_mtime_ns for path in workdir.glob("stages/**/*")}


def numbers(rows):
    return [{name: text for name, text in row.items() if name != "format_version"} for row in rows]


def during_a_cell(monkeypatch, action):
    """`action` happens once, just before the next cell's record is written."""
    write = storage.write_bytes

    def interrupted(path, content, **options):
        if path.name == "cell.json":
            monkeypatch.setattr(storage, "write_bytes", write)
            action()
        write(path, content, **options)

    monkeypatch.setattr(storage, "write_bytes", interrupted)


def test_another_config_joins_a_finished_sweep(lab):
    lab.sweep()
    before = by_cell(lab.work)
    lab.run(methods=["majority"])
    assert by_cell(lab.work).items() >= before.items()
    assert "majority" in {row["method"] for row in by_cell(lab.work)[2]}


def test_another_config_joins_a_released_study_that_has_only_its_results(lab, tmp_path):
    shutil.unpack_archive(RELEASED, tmp_path / "released", filter="data")
    study = tmp_path / "released/sweep/out"
    shutil.copytree(study, lab.work, ignore=shutil.ignore_patterns("cells", "stages"))
    lab.run()
    for name in ("results.csv", "scores.csv"):
        now, committed = by_cell(lab.work, name), by_cell(study, name)
        assert {cell: numbers(now[cell]) for cell in committed} == {c: numbers(own) for c, own in committed.items()}
        assert len(now) == len(committed) + 1
    kept = json.loads((lab.work / "receipt.json").read_text())["cells"][:-1]
    assert kept == json.loads((study / "receipt.json").read_text())["cells"]


@pytest.mark.parametrize("first", ["run", "sweep"])
def test_a_refused_command_changes_nothing(first, lab):
    getattr(lab, first)()
    before = published(lab.work)
    assert "'C'" in lab.run("--config.data.annotators=C", status=2).err
    assert published(lab.work) == before
    lab.sweep("--config.data.annotators=C", status=1)
    assert published(lab.work) == before


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_command_that_fails_changes_no_result_even_with_replace(command, lab, monkeypatch):
    def fail():
        raise capo_jax.CapoError("Planted.")

    lab.run()
    before = by_cell(lab.work)
    during_a_cell(monkeypatch, fail)
    getattr(lab, command)("--config.seed=5", "--replace", status=2 if command == "run" else 1)
    assert by_cell(lab.work) == before
    assert status(lab.work)[0]["state"] == "done"
    assert "Planted." in capo("status", lab.work).out


def test_a_narrower_sweep_keeps_the_other_cells(lab):
    lab.sweep()
    before = published(lab.work)
    lab.sweep("--config.seed=1")
    assert published(lab.work) == before


def test_a_wider_sweep_keeps_each_cells_number(lab):
    lab.sweep(seeds=(1, 2))
    before = by_cell(lab.work)
    lab.sweep(seeds=(0, 1, 2))
    assert by_cell(lab.work).items() >= before.items()
    assert seeds(lab.work) == {0: 1, 1: 2, 2: 0}


def test_a_cell_has_one_number_for_every_command(lab):
    lab.sweep(seeds=(7,))
    assert [line.split()[:2] for line in lab.sweep("--dry-run").out.splitlines()[2:4]] == [
        ["1", "seed=0"],
        ["2", "seed=1"],
    ]
    assert "is not in this config, whose cells are 1, 2" in lab.sweep("--cell", 0, status=2).err
    launched = capo("launch", "slurm", "--config", lab.config(), "--workdir", lab.work, "--dry-run").out
    assert "--array=1,2" in launched
    lab.sweep("--cell", 2)
    assert seeds(lab.work) == {0: 7, 2: 1}
    assert [cell["state"] for cell in status(lab.work)] == ["done", "pending", "done"]
    assert set(capo_jax.open_run(lab.work, cell=2).results.seed) == {1}
    lab.sweep("--cell", 1, seeds=(1, 0))
    assert seeds(lab.work) == {0: 7, 1: 0, 2: 1}


def test_replace_drops_the_cells_that_are_not_named_and_says_which(lab):
    lab.sweep()
    before, work_done = by_cell(lab.work), stages(lab.work)
    assert "would drop cell 0 (seed=0" in lab.sweep("--config.seed=1", "--replace", "--dry-run").out
    said = lab.sweep("--config.seed=1", "--replace").err
    assert "Dropped cell 0 (seed=0" in said
    assert by_cell(lab.work) == {1: before[1]}
    assert (len(status(lab.work)), pooled(lab.work)) == (1, {"1"})
    lab.sweep()
    assert (by_cell(lab.work), stages(lab.work)) == ({1: before[1], 2: before[0]}, work_done)


def test_a_run_takes_the_place_of_an_earlier_run_which_can_be_had_back(lab):
    lab.run(seed=3)
    first = by_cell(lab.work)
    lab.run(seed=4)
    assert seeds(lab.work) == {0: 4}
    assert "seed=3" in capo("status", lab.work).out
    capo("clean", lab.work, "--yes")
    work_done = stages(lab.work)
    lab.run(seed=3)
    assert (by_cell(lab.work), stages(lab.work)) == (first, work_done)


def test_a_run_stays_if_it_could_not_be_had_back(lab):
    lab.run(seed=3)
    shutil.rmtree(lab.work / "stages")
    lab.run(seed=4)
    assert seeds(lab.work) == {0: 3, 1: 4}


def test_cells_of_two_versions_of_the_data_are_not_pooled(lab):
    lab.sweep()
    lab.write_data(version=1)
    lab.sweep("--cell", 2, seeds=(0, 1, 2))
    assert pooled(lab.work) == {"0 1", "2"}
    assert [cell.get("stale", False) for cell in status(lab.work)] == [True, True, False]
    assert f"{lab.data} has changed" in capo("status", lab.work).out
    lab.data.unlink()
    assert "Cell 2 ran later, with other data" in status(lab.work)[0]["reason"]


def test_the_same_settings_on_other_data_are_another_cell(lab):
    lab.sweep()
    before = by_cell(lab.work)
    lab.write_data(version=1)
    lab.sweep()
    assert by_cell(lab.work).items() >= before.items()
    assert pooled(lab.work) == {"0 1", "2 3"}
    lab.write_data(version=0)
    lab.sweep()
    lab.data.unlink()
    assert [cell.get("stale", False) for cell in status(lab.work)] == [False, False, True, True]
    lab.write_data(version=0)
    lab.sweep("--replace")
    assert by_cell(lab.work) == before


def test_folds_of_two_versions_of_the_data_are_not_pooled(lab):
    for fold in range(3):
        lab.write_data(version=fold // 2)
        lab.sweep(seeds=(0,), **{"data.folds": 3, "data.fold": fold})
    assert pooled(lab.work) == {"0 1", "2"}


def test_cells_of_two_versions_of_a_registered_function_are_not_pooled(lab):
    for seed, body in enumerate(["len(text)", "len(text)", "len(text.split())"]):
        config = lab.config((seed,), **{"eval.metrics": ["size"]})
        function = f"@capo_jax.register('metric', 'size')\ndef size(text, own):\n    return {body}\n"
        config.write_text(config.read_text() + function)
        capo("sweep", "--config", config, "--workdir", lab.work)
    assert pooled(lab.work) == {"0 1", "2"}
    assert "other code for the metric size" in status(lab.work)[0]["reason"]


def test_data_out_of_reach_fails_no_finished_cell(lab):
    lab.sweep()
    before = published(lab.work)
    lab.data.unlink()
    assert f"{lab.data} does not exist" in lab.sweep(status=1).err
    assert [cell["state"] for cell in status(lab.work)] == ["done", "done"]
    assert published(lab.work) == before


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_two_configs_at_once_leave_a_list_that_describes_the_tables(command, lab, monkeypatch):
    during_a_cell(monkeypatch, lambda: getattr(lab, command)("--config.seed=4", methods=["majority"]))
    getattr(lab, command)("--config.seed=3")
    listed = [cell["settings"]["seed"] for cell in json.loads((lab.work / "sweep.json").read_text())["cells"]]
    assert dict(enumerate(listed)) == seeds(lab.work)
    assert listed == ([3] if command == "run" else [3, 4])


def test_the_tables_of_a_work_directory_are_never_read_back(lab):
    lab.sweep()
    whole, results = published(lab.work), capo_jax.open_run(lab.work).results
    for name in whole:
        (lab.work / name).write_text("Not a table.")
    assert capo_jax.open_run(lab.work).results.equals(results)
    capo("report", lab.work)
    assert published(lab.work) == whole
