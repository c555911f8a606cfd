import pathlib

import datasets
import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax.data import demo, given
from capo_jax.data.builders import load_corpus
from capo_jax.errors import CapoError
from capo_jax.settings.config import default_config, flatten, load_config, make_config
from capo_jax.workdir.folder import Workdir
from tests.data.files.writers import STUDY, corpus, found_in, read

FRAME = pd.DataFrame(STUDY, columns=["text", "annotator", "label", "explanation"])


def stored(value):
    return given.place(given.source_of(value))


def dataset():
    return datasets.Dataset.from_pandas(FRAME).class_encode_column("label")


@pytest.mark.parametrize(
    "value",
    [
        FRAME,
        FRAME.set_index(["text", "annotator"]),
        FRAME.pivot(index="text", columns="annotator"),
        dataset,
        lambda: datasets.DatasetDict(train=dataset().with_format("numpy")),
        lambda: (row._asdict() for row in FRAME.itertuples(index=False)),
    ],
)
def test_each_kind_of_value_gives_the_study(value):
    assert found_in(corpus(stored(value))) == STUDY


def test_gaps_and_numpys_numbers():
    frame = pd.DataFrame({"text": "Fog.", "rater": [7, 8, np.nan], "label": [1.0, 2.0, 2.0]})
    records = [{"text": "Fog.", "rater": np.int64(7 + n), "label": np.float32(1 + n)} for n in range(2)]
    for value in frame, records:
        assert [row[2:4] for row in read(stored(value))] == [["7", "1"], ["8", "2"]]


def test_a_file_is_named_by_its_content():
    assert given.source_of(FRAME) == given.source_of(FRAME.copy()) != given.source_of(FRAME[1:])


def test_a_config_takes_a_frame_a_path_or_a_function(tmp_path):
    config = default_config()
    config.data.source = FRAME
    assert make_config(flatten(config)).data.source == given.source_of(FRAME)
    assert make_config({"data.source": pathlib.Path("a.csv")}).data.source == "a.csv"
    (tmp_path / "mine.py").write_text(
        "import capo_jax\n"
        f"def annotations():\n    yield from {FRAME.to_dict('records')}\n"
        "def get_config():\n    config = capo_jax.default_config()\n"
        "    config.data.source = annotations\n    return config\n"
    )
    assert found_in(load_corpus(load_config(str(tmp_path / "mine.py")).data.source)) == STUDY


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "Expected a path, a DataFrame"),
        (FRAME[:0], "holds no annotation"),
        (FRAME[["text", "text"]], "two columns called 'text'"),
        (lambda: STUDY, "Record 1 of those given is a tuple"),
    ],
)
def test_a_value_that_is_no_table_is_refused(value, message):
    with pytest.raises(CapoError, match=message):
        make_config({"data.source": value})


def test_a_work_directory_holds_what_it_was_given(tmp_path, monkeypatch):
    source = Workdir.plan(tmp_path / "w", "run", [{"data.source": FRAME}]).save().cells[0].settings["data.source"]
    monkeypatch.setenv("CAPO_CACHE_DIR", str(tmp_path / "another machine"))
    Workdir.open((tmp_path / "w").rename(tmp_path / "moved"))
    assert found_in(load_corpus(source)) == found_in(corpus(tmp_path / "moved/given" / source)) == STUDY


@pytest.mark.full
def test_a_run_generates_and_adapts_from_frames(tiny_model, tmp_path):
    items = demo.generate_items("train", 30)
    frame = pd.DataFrame({**item.inputs, **own._asdict()} for item in items for own in item.annotations)
    config = capo_jax.load_config("smoke", {"model.name": str(tiny_model("llama")), "methods": ("sft",)})
    config.sft.epochs, config.data.annotators = 1.0, ()
    config.data.source = frame[frame.annotator.isin(["Ann1", "Ann2"])]
    assert set(capo_jax.run(config, tmp_path / "a").annotator) >= {"Ann1", "Ann2"}
    run, asked = capo_jax.open_run(tmp_path / "a"), frame[["review"]][:2]
    answers = run.generate(asked.to_dict("records"), "Ann1", "sft")
    for table in asked, datasets.Dataset.from_pandas(asked):
        assert run.generate(table, "Ann1", "sft") == answers
    adapted = run.adapt(datasets.Dataset.from_pandas(frame), "Ann3", tmp_path / "b")
    assert "adapted" in set(adapted.results.method)
    assert len(read(tmp_path / "b/given")) == len(frame)
