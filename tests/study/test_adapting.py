"""The shared model, a person who was not there, and corrections."""

import json
import os
import pty
import re
import select

import jax
import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax import cli, storage
from capo_jax.data import additions, demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from capo_jax.methods.inputs import Inputs
from capo_jax.methods.table import METHODS
from capo_jax.models.adapters import blend, cue, reduced
from capo_jax.settings.config import flatten
from capo_jax.workdir import fingerprints
from tests import support

FRESH = list(demo.generate_items("fresh", 110))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rows_by(annotator, items, **more):
    return [
        {
            "annotator": annotator,
            **item.inputs,
            **dict(zip(("label", "explanation"), item.by(annotator)[0][1:3], strict=True)),
            **more,
        }
        for item in items
    ]


def adapt(start, annotator, source, workdir, *more):
    """Held-out NLL before and after."""
    arguments = "adapt", start, "--annotator", annotator, "--input", source, "--workdir", workdir, *more
    assert cli.main(list(map(str, arguments))) == 0
    nll = pd.read_csv(workdir / "results.csv").query("metric == 'nll' and annotator == 'all'").set_index("method").value
    return nll["unadapted"], nll["adapted"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A run that Ann4 was not in."""
    settings = {"methods": ("sft_shared", "capo_shared"), "data.exclude": ("Ann4",), "data.max_items": 64}
    settings |= {
        "model.name": "llama-nano",
        "capo.epochs": 0.3,
        "wandb.mode": "disabled",
        "train.checkpoint_every": 500,
    }
    workdir = tmp_path_factory.mktemp("shared")
    capo_jax.run(capo_jax.load_config(support.LEAN, settings), workdir)
    return workdir


def test_a_shared_model_tells_its_annotators_apart(shared):
    run = capo_jax.open_run(shared)
    totals = run.results.query("annotator == 'all'").set_index(["method", "metric"]).value
    assert totals["sft_shared", "identification"] > 0.6
    assert totals["capo_shared", "preference_margin"] > totals["sft_shared", "preference_margin"] > 0
    assert run.comparisons.query("primary")[["method", "baseline"]].to_numpy().tolist() == [
        ["capo_shared", "sft_shared"]
    ]
    curve = storage.read_records(next(shared.glob("stages/capo_shared-*/*/metrics.jsonl")))
    assert curve[0]["rewards/margins"] == pytest.approx(0, abs=1e-4)  # The reference is its own start, under each cue.


def test_open_run_scores_as_the_run_did_and_blends_embeddings(shared):
    run, item = capo_jax.open_run(shared), next(demo.generate_items("dev"))
    labels = [demo.TASK.label_line(label) for label in demo.TASK.labels]
    own, other, both = (
        np.array(run.score(item.inputs, labels, name, "capo_shared")) for name in ("Ann2", "Ann3", "Ann2=1,Ann3=1")
    )
    stored = json.loads(next(shared.glob("cells/*/cell.json")).read_text())["predictions"]
    path = next(p["path"] for p in stored if (p["method"], p["annotator"]) == ("capo_shared", "Ann2"))
    assert jax.nn.softmax(own) == pytest.approx(storage.read_records(shared / path)[0]["label_probabilities"], abs=1e-4)
    assert not np.allclose(both, own) and not np.allclose(both, other)
    with pytest.raises(CapoError, match="Unknown annotator of this run 'Ann4'"):
        run.generate([item.inputs], "Ann4", "capo_shared")


@pytest.mark.full
def test_a_new_person_is_learnt_better_than_from_the_base_and_the_result_stands_alone(shared, tmp_path, capsys):
    before, source = contents(shared), write_lines(tmp_path / "new.jsonl", rows_by("Ann4", FRESH[:20]))
    start, end = adapt(shared, "Ann4", source, tmp_path / "E")
    assert re.search(rf"held-out NLL +{start:.3f} +{end:.3f}", capsys.readouterr().out)
    assert contents(shared) == before
    assert end < start
    assert end < adapt(shared, "Ann4", source, tmp_path / "base", "--method", "base", "--config.adapt.epochs=8")[1]

    shared.rename(away := shared.with_name("away"))
    try:
        assert cli.main(["generate", str(tmp_path / "E"), "--annotator", "Ann4", "--input", str(source)]) == 0
        assert (
            cli.main(["export", str(tmp_path / "E"), "--annotator", "Ann4", "--merge", "--out", f"{tmp_path}/m"]) == 0
        )
    finally:
        away.rename(shared)
    answer = next(json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{"))
    code = re.search(r"```python\n(.*?)```", (tmp_path / "m/README.md").read_text(), re.S)[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "m")
        exec(code.replace("'...'", repr(FRESH[0].inputs["review"])), {})
    assert capsys.readouterr().out == answer["text"] + "\n"


@pytest.mark.full
def test_it_trains_until_held_out_nll_stops_falling_and_never_ends_above_its_start(shared, tmp_path, capsys):
    def curve(name):
        points = storage.read_records(next(tmp_path.glob(f"{name}/stages/adapted-*/*/metrics.jsonl")))
        return [point["dev_nll"] for point in points if "dev_nll" in point]

    source = write_lines(tmp_path / "new.jsonl", rows_by("Ann4", FRESH[:20]))
    start, end = adapt(shared, "Ann4", source, tmp_path / "a", "--config.adapt.learning_rate=2e-3")
    assert (nlls := curve("a"))[0] == pytest.approx(start, abs=1e-4) and 3 < len(nlls) < 21
    assert end == pytest.approx(min(nlls), abs=1e-4) and nlls[-3] == min(nlls)
    start, end = adapt(shared, "Ann4", source, tmp_path / "b", "--config.adapt.learning_rate=5")
    assert end == start and len(curve("b")) == 3 and "the model is as it was" in capsys.readouterr().out


@pytest.mark.full
def test_three_rounds_of_corrections_lower_the_held_out_nll(shared, tmp_path, monkeypatch):
    start, method, nlls = shared, "capo_shared", []
    for turn in range(3):
        items = {item.inputs["review"]: item for item in FRESH[20 + 30 * turn :][:30]}
        questions, out = (
            write_lines(tmp_path / "items.jsonl", [{"review": r} for r in items]),
            tmp_path / f"{turn}.jsonl",
        )
        shown = []
        monkeypatch.setattr("capo_jax.cli.feedback._show", shown.append)

        def person(question, items=items, shown=shown):
            own = items[shown[-2].split("Review: ")[1].strip()].by("Ann3")[0]
            is_right = shown[-1].endswith(demo.TASK.response(own.label, own.explanation))
            return {"L": own.label, "E": own.explanation, "[": "a" if is_right else "r"}[question[0]]

        monkeypatch.setattr("builtins.input", person)
        arguments = "correct", start, "--annotator", "Ann3", "--input", questions, "--out", out, "--method", method
        assert cli.main(list(map(str, arguments))) == 0
        nlls.append(adapt(start, "Ann3", out, tmp_path / f"E{turn}"))
        start, method = tmp_path / f"E{turn}", "capo"
    curve = storage.read_records(next(start.glob("stages/adapted-*/*/metrics.jsonl")))
    first = next(point for point in curve if "loss" in point)
    assert first["pairs"] > 0 and first["rewards/margins"] == pytest.approx(0, abs=1e-4)
    assert nlls[2][1] < nlls[0][0]


@pytest.mark.full
def test_correct_in_a_terminal_saves_each_answer_at_once_and_goes_on_where_it_stopped(shared, tmp_path):
    reviews = [item.inputs["review"] for item in FRESH[:3]] + ["The soup \x1b[2J was [bold]good[/bold]."]
    source, out = write_lines(tmp_path / "items.jsonl", [{"review": r} for r in reviews]), tmp_path / "out.jsonl"
    arguments = "correct", shared, "--annotator", "Ann1", "--method", "sft_shared", "--input", source, "--out", out
    ours, theirs = pty.openpty()
    process, screen = support.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs), [""]

    def answer(question, typed):
        screen.append("")
        while question not in screen[-1]:
            assert select.select([ours], [], [], 300)[0], screen
            screen[-1] += os.read(ours, 4096).decode(errors="replace")
        os.write(ours, typed.encode())

    try:
        answer("[q]uit? ", "r\r")
        answer("Label (", "ne\r")  # Two labels begin so.
        answer("Label (", "POS\r")
        answer("Explanation: ", 'Tr\u00e8s "bon"\r')
        for _ in range(2):
            answer("[q]uit? ", "s\r")
        answer("[q]uit? ", "a\r")
        assert process.wait(60) == 0
    finally:
        process.kill()
    rewritten, accepted = map(json.loads, out.read_text().splitlines())
    assert (rewritten["label"], rewritten["explanation"], rewritten["model_written"]) == (
        "positive",
        'Tr\u00e8s "bon"',
        False,
    )
    assert accepted["model_written"] and "rejected" not in accepted
    certainties = list(map(int, re.findall(r"(\d+)% sure", "".join(screen))))
    assert len(certainties) > 1 and certainties == sorted(certainties)
    assert "\\x1b[2J was [bold]" in "".join(screen) and "\x1b[2J" not in "".join(screen)

    process = support.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
    answer("Item 1 of 2", "r\rneutral\rSo so\r")
    answer("Item 2 of 2", "")
    process.kill()
    assert json.loads(out.read_text().splitlines()[2])["explanation"] == "So so"


def read(path, earlier=(), trained=(), options=(), task=demo.TASK):
    history = additions.History(earlier, set(map(additions.id_of, trained)))
    return additions.read(str(path), [*options, ReadOptions()], task, "Ann4", history)


@pytest.mark.parametrize(
    "form",
    [
        {"rejected": {"label": "negative", "explanation": "No."}},
        {"rejected": {"text": "x", "label": "Negative", "explanation": "No.", "stopped": True}},
        {"rejected": "Label: negative\nExplanation: No."},
        {"rejected": {"text": "Label: negative\nExplanation: No."}},
        {"rejected_answer": "Label: negative\nExplanation: No."},
        {"rejected_label": "negative", "rejected_explanation": "No."},
    ],
)
def test_a_rejected_answer_is_a_contrast_in_any_form(tmp_path, form):
    rows = rows_by("Ann4", FRESH[:4], **form) + rows_by("Ann4", FRESH[4:5]) + rows_by("Ann1", FRESH[:9])
    paths = [write_lines(tmp_path / "a.jsonl", rows), tmp_path / "a.csv"]
    pd.json_normalize(rows).to_csv(paths[1], index=False)
    for path in paths:
        corpus, rejected = read(path, earlier=[FRESH[50]._replace(annotations=FRESH[50].by("Ann4"))])
        assert sorted(a[:3] for item in corpus.splits["train"] for a in item.annotations) == sorted(
            item.by("Ann4")[0][:3] for item in FRESH[:5]
        )
        assert [[a[1:3] for a in own] for own in rejected.values()] == [[("negative", "No.")]] * 4


def test_what_is_held_out(tmp_path):
    rows = rows_by("Ann4", FRESH[:8], model_written=True) + rows_by("Ann4", FRESH[8:10], model_written=False)
    path = write_lines(tmp_path / "a.jsonl", rows)

    def reviews(split, *earlier):
        return {item.inputs["review"] for item in read(path, earlier).corpus.splits[split]}

    first, second, other = (item.inputs["review"] for item in FRESH[8:11])
    assert reviews("dev") == {first, second}  # A model's own answer measures nothing.
    same, corrected = FRESH[8]._replace(annotations=FRESH[8].by("Ann4")), FRESH[9]._replace(annotations=())
    earlier = same, corrected, Item("x", {"review": other}, (Annotation("Ann4", "neutral", "x"),))
    assert reviews("dev", *earlier) == {first, other}
    assert reviews("train", *earlier) & {first, second} == {second}
    plain = load_corpus(str(path))
    assert plain.task.input_names == ["review"] and "Skipped 8 row(s) that a model wrote" in plain.notes["warnings"][0]


def test_accepted_answers_and_learnt_items_are_not_held_out_and_a_few_are_topped_up(tmp_path):
    def ids(items):
        return set(map(additions.id_of, items))

    own = [item._replace(annotations=item.by("Ann4")) for item in FRESH]
    accepted = [row | {"explanation": "A model's."} for row in rows_by("Ann4", FRESH[:10], model_written=True)]
    path = write_lines(tmp_path / "a.jsonl", accepted + rows_by("Ann4", FRESH[10:30], model_written=False))
    splits = read(path, own[:10]).corpus.splits
    assert {item.annotations for item in splits["dev"]} == {item.annotations for item in own[:10]}
    assert ids(splits["train"]) == ids(own[10:30])
    assert ids(read(path, trained=own[:27]).corpus.splits["dev"]) == ids(own[27:30])
    assert len(read(path, own[50:51]).corpus.splits["dev"]) == 6


def test_the_first_runs_settings_give_way_and_hide_no_fault(tmp_path):
    rows = rows_by("Ann4", FRESH[:5])
    path = write_lines(tmp_path / "fixes.jsonl", rows)
    assert len(read(path, options=[ReadOptions(annotator_column="file")]).corpus.splits["train"]) == 4
    pd.DataFrame(rows).assign(label="positve").rename(columns={"label": "Q3"}).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(CapoError, match=r"row 2.*positve"):
        read(tmp_path / "b.csv", options=[ReadOptions(label_column="Q3")])


def test_several_peoples_rows_are_not_taken_for_one_persons(tmp_path):
    table = pd.DataFrame(rows_by("Ann4", FRESH[:5]) + rows_by("Ann1", FRESH[5:9]))
    table.rename(columns={"annotator": "Who"}).to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(CapoError, match=r"(?s)no annotator column.*\n  --config.data.annotator_column=Who"):
        read(tmp_path / "all.csv")


def test_an_input_may_be_called_rejected(tmp_path):
    rows = [
        {"annotator": "Ann4", "inputs": {"rejected": f"Text {n}."}, "label": "a", "rejected": {"label": "b"}}
        for n in range(5)
    ]
    corpus, rejected = read(
        write_lines(tmp_path / "a.jsonl", rows), task=Task("", "{rejected}", ("a", "b"), needs_explanation=False)
    )
    assert all(item.inputs["rejected"].startswith("Text") for item in corpus.splits["train"]) and len(rejected) == 4


def test_one_persons_file_needs_no_annotator_column(tmp_path, caplog):
    pd.DataFrame(rows_by("Ann4", FRESH[:5])).drop(columns="annotator").to_csv(tmp_path / "mine.csv", index=False)
    assert [len(items) for items in read(tmp_path / "mine.csv").corpus.splits.values()] == [4, 1, 0]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotator": "ann4"}, "Unknown annotator 'Ann4'. Did you mean 'ann4'"),
        ({"label": "great"}, r"line 1.*great"),
        ({"explanation": ""}, "no explanation"),
        ({"rejected": "whatever"}, "line 1: the rejected answer 'whatever'"),
        ({"rejected_why": "x"}, "'rejected_why' is not a rejected answer"),
        ({"model_written": "maybe"}, "line 1: model_written must be true or false"),
    ],
)
def test_bad_annotations_are_refused(tmp_path, change, message):
    with pytest.raises(CapoError, match=message):
        read(write_lines(tmp_path / "a.jsonl", [row | change for row in rows_by("Ann4", FRESH[:5])]))


def test_adapt_overwrites_no_run_and_changes_no_model(shared, finished_run, tmp_path, capsys):
    source = write_lines(tmp_path / "new.jsonl", rows_by("Ann4", FRESH[:5]))
    for workdir, more, message in (
        (shared / "inside", [], "must lie outside it"),
        (finished_run[0], [], "holds another run"),
        (tmp_path / "E", ["--config.lora.rank=2"], "cannot change lora.rank"),
    ):
        arguments = "adapt", shared, "--annotator", "Ann4", "--input", source, "--workdir", workdir, *more
        assert cli.main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err


@pytest.mark.full
def test_with_only_adapters_a_new_person_starts_from_their_mean_and_a_known_one_from_their_own(finished_run, tmp_path):
    source = write_lines(tmp_path / "new.jsonl", rows_by("Ann4", FRESH[:20]) + rows_by("Ann1", FRESH[:20]))
    start, end = adapt(finished_run[0], "Ann4", source, tmp_path / "new")
    assert end < start < adapt(finished_run[0], "Ann4", source, tmp_path / "base", "--method", "base")[0]
    adapt(finished_run[0], "Ann1", source, tmp_path / "known")
    asked = FRESH[0].inputs, ["Label: neutral"], "Ann1"
    assert capo_jax.open_run(tmp_path / "known").score(*asked, "unadapted") == capo_jax.open_run(finished_run[0]).score(
        *asked
    )
    assert cli.main(["export", str(tmp_path / "new"), "--annotator", "Ann4", "--out", f"{tmp_path}/peft"]) == 0
    assert cli.main(["report", str(tmp_path / "new")]) == 0


def test_a_reduced_blend_has_the_nearest_update_of_its_rank():
    rng = np.random.default_rng(0)
    adapters = [{"lora": {"q": {"a": rng.normal(size=(1, 2, 3, 9)), "b": rng.normal(size=(1, 2, 3, 7))}}} for _ in "12"]
    mean = jax.device_get(blend(adapters, [0.5, 0.5]))
    whole, found = (each["lora"]["q"]["b"].mT @ each["lora"]["q"]["a"] for each in (mean, reduced(mean, 3)))
    left, sizes, right = np.linalg.svd(whole)
    assert found == pytest.approx(left[..., :3] * sizes[..., None, :3] @ right[..., :3, :], abs=1e-4)


def test_newcomers_are_kept_from_the_pool_and_give_nested_shares_of_their_annotations():
    def setup(count):
        settings = {"adapt.annotations": count, "data.annotators": ("Ann4",), "model.name": "llama-nano"}
        return Inputs(capo_jax.load_config(support.LEAN, settings))

    few, more = setup(5), setup(10)
    facts = (fingerprints.facts(flatten(s.config), {"train data": s.corpus.digests["train"]}) for s in (few, more))
    assert not fingerprints.at_odds(*facts)  # Or a sweep would call one of them stale.
    assert few.pool.annotators == ("Ann1", "Ann2", "Ann3")
    (small,), (large,) = (METHODS["adapted_shared"].voices(each, "Ann4") for each in (few, more))
    assert (len(small.items), len(large.items), small.cue) == (5, 10, cue())
    assert {item.id for item in small.items} < {item.id for item in large.items}
    for name, is_shared in ("sft_pooled", True), ("sft_shared", True), ("adapted_pooled", False), ("sft", False):
        assert (METHODS[name].speaker(few, "Ann4") == METHODS[name].speaker(more, "Ann4")) == is_shared
