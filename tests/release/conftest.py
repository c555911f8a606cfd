"""Each folder here holds work directories as one release wrote them. Those files never change."""

import json
import pathlib
import tarfile

import pytest

HERE = pathlib.Path(__file__).parent
ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in HERE.glob("*/*.tar.xz")}


@pytest.fixture
def stored(name):
    """The command that made the folder, and what `capo generate` printed."""
    return json.loads((ARCHIVES[name].parent / "workdirs.json").read_text())[name]


@pytest.fixture
def workdir(name, tmp_path, monkeypatch):
    """Unpacked in a new current folder, which its config's paths are relative to."""
    for each in {"bert", name, "crowd" if name == "adapt" else name}:
        with tarfile.open(ARCHIVES[each]) as archive:
            archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.csv")]:
        path.write_bytes(path.read_bytes().replace(b"@FOLDER@", bytes(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return pathlib.Path(name, "out")
