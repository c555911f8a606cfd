"""What a user gets who changes nothing."""

import json
import shutil

import pandas as pd
import pytest

import capo_jax
from capo_jax import storage
from capo_jax.use.trained import TrainedCell
from tests.study.store.lab import capo, pooled, status

SMALL = ["--config.model.name=llama-nano", "--config.data.max_items=32", "--config.wandb.mode=disabled"]
SMALL += ["--config.eval.max_items=6", "--config.train.checkpoint_every=500", "--config.data.annotators=Ann1,Ann2"]


def run(workdir, *flags, status=0):
    return capo("run", "--config", "smoke", *SMALL, *flags, "--workdir", workdir, status=status)


def figures(workdir, metric):
    totals = pd.read_csv(workdir / "results.csv").query("metric == @metric")
    return totals.set_index(["method", "annotator"]).value


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    return (workdir := tmp_path_factory.mktemp("defaults")), run(workdir)


@pytest.fixture
def copy(default_run, tmp_path, lab):
    return shutil.copytree(default_run[0], tmp_path / "copy")


def test_a_run_has_both_controls_starts_from_the_pooled_model_and_writes_a_report(default_run):
    workdir, said = default_run
    assert set(figures(workdir, "nll").index.get_level_values(0)) == {"sft", "sft_continued", "sft_matched", "capo"}
    assert (workdir / "report/index.html").exists() and "no verdict" in said.out.lower()
    (everyone,) = (path.parent.name for path in workdir.glob("stages/sft_pooled-*/done.json"))
    assert [json.loads(path.read_text())["needs"] for path in workdir.glob("stages/sft-*/done.json")] == [
        [everyone]
    ] * 2


def test_sft_keeps_its_best_checkpoint(copy):
    run(copy, "--config.methods=sft", "--config.sft.epochs=60", "--config.data.max_items=6", "--config.sft.init=base")
    model = TrainedCell(copy).record["models"]["sft"]["Ann1"]
    nlls = [point["dev_nll"] for point in storage.read_records(copy / model["curve"]) if "dev_nll" in point]
    assert figures(copy, "nll")["sft", "Ann1"] == pytest.approx(min(nlls), abs=1e-4)


def test_without_samples_nothing_is_decoded_and_personal_bits_are_against_the_pooled_model(copy):
    said = run(copy, "--config.eval.samples=0", "--config.methods=sft_pooled,sft")
    assert "decoding" not in said.err and figures(copy, "attribution").get("sft") is None
    scores = pd.read_csv(copy / "scores.csv").query("annotator == 'Ann1'").set_index(["method", "item"])
    nats = scores.nll * scores.tokens
    expected = (nats["sft_pooled"] - nats["sft"]).mean() / 0.693147
    assert figures(copy, "personal_bits")["sft", "Ann1"] == pytest.approx(expected, abs=1e-2)


def test_personal_bits_are_the_same_where_the_pooled_model_is_only_a_start(default_run, copy):
    run(copy, "--config.eval.samples=0", "--config.methods=sft_pooled,sft")
    ours, theirs = (figures(workdir, "personal_bits")["sft"].to_dict() for workdir in (default_run[0], copy))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(("method", "next_one"), [("sft_continued", "sft_matched"), ("sft", "capo")])
def test_a_model_that_collapses_fails_its_cell_and_nothing_is_made_of_it(method, next_one, tmp_path, lab):
    said = run(tmp_path / "w", f"--config.{method}.learning_rate=1000", status=1)
    assert "has collapsed" in said.err and f"capo: {method}" in said.err
    assert not [path for name in (method, next_one) for path in tmp_path.glob(f"w/stages/{name}-*/done.json")]
    assert not (tmp_path / "w/results.csv").exists()
    assert "is failed" in capo("export", tmp_path / "w", "--annotator=Ann1", "--out", tmp_path / "out", status=2).err


def test_max_cost_holds_capo_that_far_above_its_control(copy):
    def costs(*flags):
        run(copy, "--config.capo.learning_rate=2e-3", "--config.capo.nll_weight=0", "--config.eval.samples=0", *flags)
        return (figures(copy, "nll")["capo"] - figures(copy, "nll")["sft_continued"]).to_numpy()

    assert costs().min() > 0.05
    assert costs("--config.capo.max_cost=0.03") == pytest.approx(0.0295, abs=6e-4)


def test_a_held_out_item_that_stands_in_train_is_counted_and_not_scored(lab):
    lab.data.write_text(lab.data.read_text().replace("Review 0.", "Review 10."))
    assert "1 dev" in lab.run().err
    assert set(pd.read_csv(lab.work / "scores.csv")["item"]) == {1, 2, 3, 4, 5}
    assert storage.read_json(lab.work / "receipt.json")["cells"][0]["leaks"] == {"dev": 1}


def test_a_stale_cell_generates_and_exports_only_when_asked(lab):
    lab.run(methods=["sft"])
    lab.write_data(version=1)
    (items := lab.folder / "items.jsonl").write_text('{"text": "Review 1."}\n')
    flags = [lab.work, "--annotator=A", "--method=sft"]
    for command in ("generate", *flags, "--input", items), ("export", *flags, "--merge", "--out", lab.folder / "out"):
        assert f"is stale. {lab.data} has changed since it ran" in capo(*command, status=2).err
        assert capo(*command, "--allow-stale").out
    with pytest.raises(capo_jax.CapoError, match="allow_stale=True"):
        capo_jax.open_run(lab.work).generate([{"text": "Review 1."}], "A", "sft")


@pytest.mark.full
def test_an_edited_config_json_parts_two_seeds_and_leaves_the_first_as_it_was(lab, tiny_model):
    model = shutil.copytree(tiny_model("llama"), lab.folder / "model")
    settings = {"methods": ["sft"], "model.name": str(model), "eval.samples": 0}

    def likelihood():
        return capo_jax.open_run(lab.work, 0, allow_stale=True).score("Review 1.", ["Label: good"], "A", "sft")

    lab.sweep(seeds=[0], **settings)
    before, config = likelihood(), json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    lab.sweep(seeds=[1], **settings)
    assert "0 1" not in pooled(lab.work) and "another config.json" in str(status(lab.work)[0])
    assert likelihood() == before
