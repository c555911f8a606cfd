import pathlib

import datasets
import numpy as np
import pandas as pd
import pytest

from capo_jax.data import given
from capo_jax.errors import CapoError
from capo_jax.settings.config import default_config, flatten, load_config, make_config
from tests.data.files.writers import STUDY, corpus, found_in, read

FRAME = pd.DataFrame(STUDY, columns=["text", "annotator", "label", "explanation"])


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
    assert found_in(corpus(given.stored(value))) == STUDY


def test_gaps_and_numpys_numbers():
    frame = pd.DataFrame({"text": "Fog.", "rater": [7, 8, np.nan], "label": [1.0, 2.0, 2.0]})
    records = [{"text": "Fog.", "rater": np.int64(7 + n), "label": np.float32(1 + n)} for n in range(2)]
    for value in frame, records:
        assert [row[2:4] for row in read(given.stored(value))] == [["7", "1"], ["8", "2"]]


def test_a_file_is_named_by_its_content():
    assert given.stored(FRAME) == given.stored(FRAME.copy()) != given.stored(FRAME[1:])


def test_a_config_takes_a_frame_a_path_or_a_function(tmp_path):
    config = default_config()
    config.data.source = FRAME
    assert make_config(flatten(config)).data.source == given.stored(FRAME)
    assert make_config({"data.source": pathlib.Path("a.csv")}).data.source == "a.csv"
    (tmp_path / "mine.py").write_text(
        "import capo_jax\n"
        f"def annotations():\n    yield from {FRAME.to_dict('records')}\n"
        "def get_config():\n    config = capo_jax.default_config()\n"
        "    config.data.source = annotations\n    return config\n"
    )
    assert found_in(corpus(load_config(str(tmp_path / "mine.py")).data.source)) == STUDY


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
