"""Which code made a result."""

import contextlib
import importlib.metadata
import json
import pathlib
import platform
import subprocess

import capo_jax

_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tensorflow-datasets"),
    *("transformers", "tokenizers", "numpy", "scikit-learn", "wandb"),
)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "capo_jax": capo_jax.__version__}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def commit() -> str | None:
    """Of the checkout, with "-dirty" if it has changes, or of an install from git. A wheel has none."""
    checkout = pathlib.Path(capo_jax.__file__).parents[1]
    with contextlib.suppress(OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(importlib.metadata.distribution("capo_jax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
