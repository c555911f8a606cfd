import dataclasses
import functools
import hashlib
import http.server
import json
import resource

import pytest

from capo_jax.data import demo, public
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import SPLITS, Annotation
from capo_jax.data.summary import summarize
from capo_jax.errors import CapoError
from tests import support
from tests.data.files.writers import CLEAN, HEADER, as_rows, write

# Synthetic, in the form of VariErrNLI.
ENTRY = {
    "text": {"context": "A {brace} and a \\ stay.", "statement": "Ünïcode too."},
    "annotations": {"Ann1": "entailment,neutral", "Ann2": "", "Ann3": "contradiction"},
    "other_info": {"explanations": ["first", " second ", "third"]},
}
VARIERR = public.DATA_SETS["varierr"]
CONTENT = json.dumps({"007": ENTRY}).encode()


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """A loopback server in the place of the pinned one. Gives the files that it serves."""
    paths = [tmp_path / "served" / f"{VARIERR.stem}_{split}.json" for split in SPLITS]
    paths[0].parent.mkdir(parents=True)
    for path in paths:
        path.write_bytes(CONTENT)

    class Files(http.server.SimpleHTTPRequestHandler):
        __init__ = functools.partialmethod(http.server.SimpleHTTPRequestHandler.__init__, directory=tmp_path / "served")

    monkeypatch.delenv("CAPO_DATA_DIR", raising=False)
    monkeypatch.setenv("CAPO_CACHE_DIR", str(tmp_path / "cache"))
    checksums = (hashlib.sha256(CONTENT).hexdigest(),) * 3
    monkeypatch.setitem(public.DATA_SETS, "varierr", dataclasses.replace(VARIERR, checksums=checksums))
    with support.serving(Files) as url:
        monkeypatch.setattr(public, "LEWIDI_URL", url)
        yield paths


def test_a_download_is_read_and_then_kept(upstream, tmp_path):
    (item,) = load_corpus("varierr").splits["dev"]
    assert (item.id, item.inputs) == ("007", ENTRY["text"])
    assert item.annotations == (
        Annotation("Ann1", "entailment", "first"),
        Annotation("Ann1", "neutral", "second"),
        Annotation("Ann3", "contradiction", "third"),
    )
    assert list((tmp_path / "cache").rglob("*array_record*"))
    for path in upstream:
        path.unlink()
    assert load_corpus("varierr").splits["dev"] == (item,)


@pytest.mark.parametrize(("content", "cause"), [(None, "404"), (b"{}", "SHA256")])
def test_a_failed_download_says_which_files_to_put_where(upstream, content, cause):
    upstream[1].write_bytes(content) if content else upstream[1].unlink()
    with pytest.raises(CapoError, match=cause) as raised:
        load_corpus("varierr")
    assert all(f"$CAPO_DATA_DIR/{VARIERR.stem}_{split}.json" in str(raised.value) for split in SPLITS)
    upstream[1].write_bytes(CONTENT)
    assert len(load_corpus("varierr").splits["dev"]) == 1


def test_the_data_folder_replaces_the_download(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPO_DATA_DIR", str(tmp_path / "empty"))
    with pytest.raises(CapoError, match=r"empty/.*_train\.json is missing"):
        load_corpus("varierr")
    monkeypatch.setenv("CAPO_DATA_DIR", str((tmp_path / "served").rename(tmp_path / "copy")))
    assert len(load_corpus("varierr").splits["test"]) == 1


def test_a_folder_with_a_data_sets_name_is_pointed_out_unless_a_run_made_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    write(tmp_path / "demo/mine.csv", HEADER, CLEAN)
    assert "write ./demo" in load_corpus("demo").notes["warnings"][0]
    assert as_rows(load_corpus("./demo")) == CLEAN
    (tmp_path / "demo/sweep.json").touch()
    assert not load_corpus("demo").notes.get("warnings")


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CAPO_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.raises(CapoError, match=r"Cannot write to the cache .*file/cache.*CAPO_CACHE_DIR"):
        load_corpus("demo")


def test_prepared_data_is_read_with_no_write_and_a_full_disk_leaves_nothing_half_done(tmp_path, monkeypatch):
    path = str(write(tmp_path / "a.csv", HEADER, [[*row[:4], "so " * 9000, row[5]] for row in CLEAN]))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(CapoError, match=r"Cannot write to the cache .*: its disk is full"):
            load_corpus(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    prepared = load_corpus(path)
    monkeypatch.delattr("filelock.FileLock")
    assert load_corpus(path).splits == prepared.splits and len(as_rows(prepared)) == len(CLEAN)


def test_demo_comes_back_from_tfds_in_order():
    assert load_corpus("demo").splits == {split: tuple(demo.generate_items(split)) for split in SPLITS}


@pytest.mark.parametrize(
    ("name", "items", "annotations", "pairs"),
    [
        ("varierr", [388, 50, 50], [1505, 187, 199], {"any": [4426, 530, 596], "same_label": [2528, 368, 364]}),
        ("paraphrase", [400, 50, 50], [1600, 200, 200], {"same_label": [1292, 142, 176], "near": [2466, 292, 348]}),
        ("puns", [1206, 180, 353], [4358, 668, 1252], {"any": [13408, 2094, 3800], "near": [11542, 1810, 3168]}),
        ("armis", [657, 141, 145], [1971, 423, 435], {}),
        ("convabuse", [2398, 812, 840], [7144, 2414, 2610], {}),
        ("hs-brexit", [784, 168, 168], [4704, 1008, 1008], {}),
        ("md-agreement", [6592, 1104, 3057], [32960, 5520, 15285], {}),
    ],
)
def test_public_data_has_the_published_counts(public_data, name, items, annotations, pairs):
    splits = summarize(load_corpus(name))["splits"].values()
    assert [split["items"] for split in splits] == items
    assert [split["annotations"] for split in splits] == annotations
    assert {policy: [split["pairs"][policy] for split in splits] for policy in pairs} == pairs


def test_convabuses_soft_labels_come_from_its_ratings(public_data):
    for split, items in load_corpus("convabuse").splits.items():
        stored = json.loads((public_data / f"{public.DATA_SETS['convabuse'].stem}_{split}.json").read_text())
        shares = [sum(a.label == "1" for a in item.annotations) / len(item.annotations) for item in items]
        assert shares == pytest.approx([entry["soft_label"]["1"] for entry in stored.values()], abs=0.0051)


def test_each_explanation_has_its_author_in_the_original_release(public_data):
    if not (public_data / "varierr.json").exists():
        pytest.skip("no copy of the original release")
    original = {
        (entry["context"], f"Ann{record['annotator'] + 1}", label, record["reason"].strip())
        for entry in map(json.loads, (public_data / "varierr.json").read_text().splitlines())
        for label in VARIERR.task.labels
        for record in entry[label]
    }
    items = [item for split in load_corpus("varierr").splits.values() for item in split]
    assert {(item.inputs["context"], *annotation[:3]) for item in items for annotation in item.annotations} <= original
