"""Changes to the top-level files of a work directory: by one worker at a time, and to all of them or to none.

Several files cannot be replaced at once, so their new contents are first written as one archive. While that
exists, readers look there, and the next writer completes what a killed one began.
"""

import contextlib
import io
import time
import zipfile
from collections.abc import Iterator, Mapping

from etils import epath

from capo_jax import storage
from capo_jax.errors import CapoError, Damaged, RunError
from capo_jax.steps.leases import Lease

_JOURNAL = "update.zip"
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def locked(root: epath.Path) -> Iterator[Lease]:
    if root.exists() and not root.is_dir():
        raise CapoError(f"The work directory {root} is a file.")
    while not (lock := Lease.take(root / "lock")):
        time.sleep(_POLL_SECONDS)
    try:
        if files := _journal(root):
            _apply(root, files)
        yield lock
    finally:
        lock.release()


def write(lock: Lease, files: Mapping[str, bytes]) -> None:
    """A file with no content is deleted."""
    root, archive = lock.folder.parent, io.BytesIO()
    if lock.lost:
        raise RunError(f"Another worker took over {root} while this one was silent. Run the same command again.")
    if len(files) > 1:
        with zipfile.ZipFile(archive, "w") as journal:
            for name, content in files.items():
                journal.writestr(name, content)
        storage.write_bytes(root / _JOURNAL, archive.getvalue())
    _apply(root, files)


def read(root: epath.Path, name: str) -> bytes | None:
    """None if there is no such file."""
    if name in (files := _journal(root)):
        return files[name] or None
    return storage.read_bytes(root / name) if (root / name).exists() else None


def _apply(root: epath.Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if content:
            storage.write_bytes(root / name, content)
        else:
            storage.remove(root / name)
    storage.remove(root / _JOURNAL)


def _journal(root: epath.Path) -> dict[str, bytes]:
    path = root / _JOURNAL
    try:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as journal:
            return {name: journal.read(name) for name in journal.namelist() if "/" not in name}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except zipfile.BadZipFile as error:
        raise Damaged(f"{path} is damaged: {error}. Delete it, and run `capo report {root}`.") from error
