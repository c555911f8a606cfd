import csv
import io

import numpy as np
from etils import epath

from capo_jax import storage
from capo_jax.workdir import tables


def test_numbers_are_written_as_python_writes_them_with_six_digits():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=20_000) * 10.0 ** rng.integers(-9, 18, 20_000)).tolist()
    values += [(n + 0.5) / 1e6 for n in range(100_000, 101_000)]
    values += [0.0, -0.0, 1.0, 0.9999996, 1e-4, 9.999999e-5, 0.1, 99999.96, float("inf")]
    content = tables.as_csv(tables.of([{"value": value} for value in [*values, float("nan"), None]])).decode()
    written = [row["value"] for row in csv.DictReader(io.StringIO(content))]
    assert written == [*(repr(float(f"{value:.6g}")) for value in values), "", ""]


def test_text_stays_text_and_comes_back_whole():
    names = ["=1+1", "'=1", 'say "no"', "a,b", "two\nlines", "cr\rhere", "007", "NA", "-5", "é", " spaced "]
    content = tables.as_csv(tables.of([{"item": name, "value": 1.5} for name in names]))
    in_sheet = [row["item"] for row in csv.DictReader(io.StringIO(content.decode(), newline=""))]
    assert in_sheet == list(map(storage.as_sheet_text, names))
    assert in_sheet[0] == "'=1+1"
    path = epath.Path("scores.csv")
    assert tables.parse(content, path, ["item"])["item"].tolist() == names
