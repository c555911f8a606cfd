import csv
import json
import subprocess
import sys

import pytest
from etils import epath

from capo_jax import storage
from capo_jax.errors import CapoError, RunError
from capo_jax.steps import leases
from capo_jax.steps.leases import Lease
from tests.support import read_table


def test_text_stays_text_in_a_sheet_and_comes_back_whole(tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", "'=x", "'quoted", "-5", "007", 'a,"b"\nc', "a\rb", "<script>", "$(x)"]
    storage.write_sheet(tmp_path / "t.csv", ["text"], [{"text": text} for text in texts])
    with (tmp_path / "t.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:8] == ["'=1+1", "'+x", "'-x", "'@x", "''=x", "'quoted", "-5"]
    assert [row["text"] for row in read_table(tmp_path / "t.csv")] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 99}', "Upgrade capo_jax"), ("{}", "no format version"), ('{"a', "not valid JSON")],
)
def test_a_file_that_we_cannot_read_is_named(tmp_path, content, message):
    (tmp_path / "x.json").write_text(content)
    for read in storage.read_json, storage.read_records:
        with pytest.raises(CapoError, match=rf"x\.json.*{message}"):
            read(tmp_path / "x.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "x").write_bytes('{"a": "é\u2028"}\r\n\r\n{"a": 2}'.encode(encoding))
    lines = list(storage.json_lines(tmp_path / "x"))
    assert lines == [(f"{tmp_path}/x, line 1", {"a": "é\u2028"}), (f"{tmp_path}/x, line 3", {"a": 2})]


@pytest.mark.parametrize("remote", [False, True])
def test_an_exclusive_write_has_one_winner(tmp_path, remote):
    path = f"memory://{tmp_path}/x" if remote else tmp_path / "x"
    storage.write_bytes(path, b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write_bytes(path, b"second", exclusive=True)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    storage.write_text(tmp_path / "x", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(RunError, match="No space left"):
        storage.write_text(tmp_path / "x", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_lease_has_one_holder_until_released(tmp_path):
    folder = epath.Path(tmp_path)
    first = Lease.take(folder)
    assert Lease.take(folder) is None
    assert not first.lost
    first.release()
    assert not leases.is_held(folder)
    second = Lease.take(folder)
    assert (second.number, first.lost) == (2, True)
    second.release()


def test_a_deleted_lease_file_does_not_cost_the_next_holder_its_lease(tmp_path):
    folder = epath.Path(tmp_path)
    for _ in range(3):
        Lease.take(folder).release()
    (tmp_path / "lease-1.json").unlink()
    lease = Lease.take(folder)
    assert (lease.number, lease.lost) == (4, False)
    lease.release()


def test_a_lease_time_that_is_no_number_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPO_LEASE_SECONDS", "2m")
    with pytest.raises(CapoError, match=r"CAPO_LEASE_SECONDS must be a number of seconds.*'2m'"):
        Lease.take(epath.Path(tmp_path))


def test_a_dead_process_frees_its_lease_at_once(tmp_path):
    code = "import sys, etils.epath as e; from capo_jax.steps.leases import Lease; Lease.take(e.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert not storage.read_json(tmp_path / "lease-1.json")["released"]
    assert not leases.is_held(epath.Path(tmp_path))


def test_a_silent_owner_on_another_host_loses_its_lease_in_time(tmp_path):
    Lease.take(epath.Path(tmp_path)).release()
    path = tmp_path / "lease-1.json"
    owner = json.loads(path.read_text()) | {"host": "elsewhere", "released": False}
    path.write_text(json.dumps(owner))
    assert leases.is_held(epath.Path(tmp_path))
    path.write_text(json.dumps(owner | {"heartbeat": owner["heartbeat"] - 121}))
    assert not leases.is_held(epath.Path(tmp_path))


def test_a_missing_number_is_a_blank_cell(tmp_path):
    storage.write_sheet(tmp_path / "sheet.csv", ["text", "number"], [{"text": "nan", "number": float("nan")}])
    assert (tmp_path / "sheet.csv").read_text() == "text,number\nnan,\n"
