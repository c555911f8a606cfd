import errno
import json
import re
import shutil

import pytest
from etils import epath

from capo_jax.steps.leases import Lease
from tests.study.store.lab import by_cell, capo, published, status


def files(folder):
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def listed(output):
    """The kind of each path."""
    return {path: kind for kind, path in re.findall(r"^(\w.*?)  +((?:stages|cells)/\S+)", output, re.M)}


@pytest.fixture
def trained(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "trained")


def test_it_frees_what_it_lists_and_only_with_yes(trained):
    (final, *_), before = sorted(trained.glob("stages/sft-*/attempt-1/step-*")), published(trained)
    stage = final.parents[1].relative_to(trained)
    planted = {
        f"{stage}/attempt-1/step-1": "older checkpoints",
        f"{stage}/attempt-1/step-2.orbax-checkpoint-tmp": "dead attempts",
        f"{stage}/attempt-7/step-3": "dead attempts",
        "stages/sft-0123456789abcdef": "steps of no cell",
    }
    for path in planted:
        shutil.copytree(final, trained / path)
    (trained / "stages/notes.txt").write_text("Mine.")
    optimizers = {path.relative_to(trained).as_posix() for path in trained.glob("stages/*/*/*/optimizer")}
    optimizers = {path for path in optimizers if not path.startswith(tuple(f"{each}/" for each in planted))}
    assert len(optimizers) == 4
    wanted, had = planted | dict.fromkeys(optimizers, "optimizer state"), files(trained)
    assert listed(capo("clean", trained).out) == wanted
    assert files(trained) == had
    assert listed(capo("clean", trained, "--yes").out) == wanted
    gone = {path for path in had if path.startswith(tuple(f"{each}/" for each in wanted))}
    assert had.keys() - files(trained).keys() == gone
    assert published(trained) == before
    assert "nothing to free" in capo("clean", trained).out


def test_afterwards_models_answer_and_export_and_an_ablation_starts_from_the_kept_sft(trained, finished_run, lab):
    items = lab.folder / "items.jsonl"
    items.write_text('{"review": "The soup was awful."}\n')

    def generated(workdir):
        return capo("generate", workdir, "--annotator", "Ann1", "--input", items).out

    capo("clean", trained, "--yes")
    assert generated(trained) == generated(finished_run[0]) != ""
    capo("export", trained, "--annotator", "Ann1", "--out", lab.folder / "adapter")
    assert (lab.folder / "adapter/adapter_model.safetensors").exists()
    sft = {path: size for path, size in files(trained).items() if path.startswith("stages/sft-")}
    capo(*finished_run[1], "--config.capo.beta=0.5", "--workdir", trained)
    assert {path: size for path, size in files(trained).items() if path.startswith("stages/sft-")} == sft
    assert len(list(trained.glob("stages/capo-*/done.json"))) == 4


@pytest.mark.full
def test_afterwards_the_report_has_its_curves(trained):
    capo("clean", trained, "--yes")
    capo("report", trained)
    assert "demo: training" in (trained / "report/index.html").read_text()


def test_a_leased_stage_is_left_alone(trained):
    stage = next(trained.glob("stages/sft-*"))
    held = [Lease.take(epath.Path(folder)) for folder in (stage, trained / "stages/sft-0123456789abcdef")]
    try:
        capo("clean", trained, "--yes")
        assert [path.parents[2] for path in trained.glob("stages/*/*/*/optimizer")] == [stage]
        assert held[1].folder.exists()
    finally:
        for lease in held:
            lease.release()


@pytest.mark.parametrize("keep", ["last", "best"])
def test_an_unfinished_stage_keeps_what_it_resumes_from(keep, trained):
    final, (path,) = next(trained.glob("stages/sft-*/attempt-1/step-*")), trained.glob("cells/*/cell.json")
    record = json.loads(path.read_text())
    record["settings"]["train.keep"] = keep
    path.write_text(json.dumps(record))
    (final.parents[1] / "done.json").unlink()
    older = shutil.copytree(final, final.with_name("step-0"))
    capo("clean", trained, "--yes")
    assert older.exists() == (keep == "best")
    assert (final / "optimizer").exists()


def test_a_checkpoint_that_a_blend_names_is_kept(trained):
    final, (path,) = next(trained.glob("stages/sft-*/attempt-1/step-*")), trained.glob("cells/*/cell.json")
    blended, record = shutil.copytree(final, final.with_name("step-1")), json.loads(path.read_text())
    record["models"]["sft"]["Ann1"]["blend"] = {blended.relative_to(trained).as_posix(): 1.0}
    path.write_text(json.dumps(record))
    capo("clean", trained, "--yes")
    assert (blended / "weights").exists()


def test_the_stages_of_dropped_cells_go_and_status_counts_the_bytes(lab):
    lab.sweep()
    lab.sweep("--config.seed=1", "--replace")
    assert set(listed(capo("clean", lab.work, "--yes").out).values()) == {"dropped cells", "steps of no cell"}
    (cell,) = status(lab.work)
    own = {name: size for name, size in files(lab.work / "cells").items() if name != "list.json"}
    assert cell["bytes"] == sum(files(lab.work / "stages").values()) + sum(own.values())
    assert f"Disk use: {sum(files(lab.work).values()) / 1000:.1f} kB" in capo("status", lab.work).out
    kept = by_cell(lab.work)
    assert "Scoring" not in lab.sweep("--config.seed=1").err
    assert by_cell(lab.work) == kept


def test_no_stage_goes_while_a_cells_record_is_damaged(lab):
    lab.sweep()
    had = files(lab.work / "stages")
    next(lab.work.glob("cells/*/cell.json")).write_text("{")
    assert "does not say which steps it needs" in capo("clean", lab.work, "--yes").err
    assert files(lab.work / "stages") == had


@pytest.mark.parametrize("is_published_since", [False, True])
def test_no_step_goes_while_a_listed_cells_folder_is_lost(is_published_since, lab):
    lab.sweep()
    had, before = files(lab.work / "stages"), by_cell(lab.work)
    shutil.rmtree(lab.work / "cells" / status(lab.work)[1]["id"])
    if is_published_since:
        capo("report", lab.work)
    assert "does not say which steps it needs" in capo("clean", lab.work, "--yes").err
    assert (files(lab.work / "stages"), by_cell(lab.work)) == (had, before)


def test_a_folder_that_cannot_be_written_gets_one_message(lab, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EROFS, "Read-only file system")

    lab.sweep()
    lab.sweep("--config.seed=1", "--replace")
    monkeypatch.setattr("capo_jax.storage.remove", refuse)
    said = capo("clean", lab.work, "--yes", status=1).err
    assert said.count("\n") == 1 and f"Cannot delete {lab.work}" in said and "Read-only file system" in said
