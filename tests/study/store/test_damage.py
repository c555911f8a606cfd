"""Damage to any one stored file is mended, or named with the way out."""

import errno
import os
import re
import shutil

import pytest

from capo_jax import cli
from tests.study.store.lab import by_cell, capo, published

HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "deleted": lambda path: path.unlink(),
    "overwritten": lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
}
SOME_HARMS = ["cut short", *(pytest.param(name, marks=pytest.mark.full) for name in HARMS if name != "cut short")]


def one_of_each_kind(workdir):
    paths = sorted(path.relative_to(workdir) for path in workdir.rglob("*") if path.is_file())
    return list({re.sub(r"[0-9a-f]{16,}|\d+", "", str(path)): path for path in paths}.values())


def follow(advice, path):
    """It must name the file, or the checkpoint that the file is part of."""
    assert re.sub(r"(step-\d+)/.*", r"\1", str(path)) in advice
    shutil.rmtree(re.search(r"Delete (\S+) and run", advice)[1])


@pytest.mark.parametrize("harm", SOME_HARMS)
def test_any_file_of_a_sweep(harm, lab, capsys):
    lab.sweep()
    paths, whole = one_of_each_kind(lab.work), published(lab.work)
    assert {"lease-1.json", "done.json", "scores.json", "cell.json", "sweep.json"} <= {path.name for path in paths}
    for index, path in enumerate(paths):
        copy = shutil.copytree(lab.work, lab.folder / str(index))
        HARMS[harm](copy / path)
        capo("status", copy)
        capo("clean", copy, "--yes")
        if f"{copy / path}" in (said := lab.sweep(work=copy).err) and "Delete" in said:
            follow(said, copy / path)
            lab.sweep(work=copy)
        assert published(copy) == whole, path


@pytest.mark.parametrize(
    ("pattern", "harm"), [("stages/predict-*/done.json", "cut short"), ("cells/*/lease-1.json", "emptied")]
)
def test_a_damaged_marker_or_lease_stops_no_cell_that_needs_it(pattern, harm, lab):
    lab.run()
    before = by_cell(lab.work)
    HARMS[harm](next(lab.work.glob(pattern)))
    shutil.rmtree(next(lab.work.glob("stages/score-*")))
    lab.run()
    assert by_cell(lab.work) == before


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["sweep.json", "results.csv", "scores.csv"])
def test_a_file_that_nothing_can_make_again_is_named_and_the_others_stay(name, harm, lab):
    lab.sweep(seeds=(0,))
    for folder in ("cells", "stages"):
        shutil.rmtree(lab.work / folder)
    HARMS[harm](lab.work / name)
    left = published(lab.work)
    for said in capo("report", lab.work, status=2).err, lab.run(seed=1, status=2).err:
        assert str(lab.work / name) in said and "Restore it from a copy" in said
    assert published(lab.work) == left


def test_a_deleted_checkpoint_is_named_and_trained_again(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run[0], tmp_path / "copy")
    export = "export", workdir, "--annotator", "Ann1=1,Ann2=1", "--out", tmp_path / "adapter"
    shutil.rmtree(checkpoint := next(workdir.glob("stages/capo-*/*/step-*")))
    said = capo(*export, status=2).err
    assert str(checkpoint) in said and "`capo run`" in said
    assert "its step is done again" in capo(*finished_run[1], "--workdir", workdir).err
    capo(*export)
    assert by_cell(workdir) == by_cell(finished_run[0])


@pytest.mark.full
@pytest.mark.parametrize("harm", ["cut short", "deleted", "overwritten"])
def test_any_file_of_a_trained_model(harm, lab, capsys):
    items, settings = lab.folder / "items.jsonl", {"methods": ["sft"], "data.annotators": ["A"], "sft.epochs": 1}
    items.write_text('{"text": "Review 3."}\n')
    lab.run(**settings)

    def generate(workdir):
        return ["generate", str(workdir), "--annotator", "A", "--method", "sft", "--input", str(items)]

    answer = capo(*generate(lab.work)).out
    paths = [path for path in one_of_each_kind(lab.work) if re.match(r"cells/.*/tokenizer|stages/sft", str(path))]
    assert len(paths) > 10
    for index, path in enumerate(paths):
        copy = shutil.copytree(lab.work, lab.folder / str(index))
        HARMS[harm](copy / path)
        if cli.main(generate(copy)):
            said = capsys.readouterr().err
            if "Delete" in said:
                follow(said, copy / path)
            else:
                assert str(copy / path) in said and "`capo run`" in said
        lab.run(work=copy, **settings)
        assert (capo(*generate(copy)).out, by_cell(copy)) == (answer, by_cell(lab.work)), path


@pytest.mark.parametrize("name", ["scores.json", "cell.json", "results.csv"])
def test_a_full_disk_gets_advice_and_loses_nothing(name, lab, monkeypatch):
    def replace(draft, path):
        if str(path).endswith(name):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.rename(draft, path)

    lab.sweep(seeds=(0,))
    before = by_cell(lab.work)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        said = lab.sweep(status=1).err
    assert "`capo clean`" in said and "Traceback" not in said
    assert by_cell(lab.work)[0] == before[0]
    lab.sweep()
    assert list(by_cell(lab.work)) == [0, 1]
    assert not list(lab.work.rglob(".*"))
