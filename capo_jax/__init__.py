"""Cross-Annotator Preference Optimization in JAX. docs/reference/python.md describes the names in `__all__`."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "CapoError",
    "Run",
    "add_key",
    "add_method",
    "axis",
    "default_config",
    "fit_law",
    "grid",
    "load_config",
    "open_run",
    "register",
    "run",
    "sweep",
    "zipped",
]

if TYPE_CHECKING:
    from capo_jax.errors import CapoError
    from capo_jax.methods.table import add_method
    from capo_jax.scaling.laws import fit_law
    from capo_jax.settings.axes import axis, grid, zipped
    from capo_jax.settings.config import default_config, load_config
    from capo_jax.settings.registry import add_key, register
    from capo_jax.sweeps.sweeps import run, sweep
    from capo_jax.use.runs import Run, open_run
else:
    # Imported on first use, so that importing the package costs nothing.
    _HOMES = {
        "CapoError": "errors",
        "add_method": "methods.table",
        "fit_law": "scaling.laws",
        **dict.fromkeys(["axis", "grid", "zipped"], "settings.axes"),
        **dict.fromkeys(["default_config", "load_config"], "settings.config"),
        **dict.fromkeys(["register", "add_key"], "settings.registry"),
        **dict.fromkeys(["run", "sweep"], "sweeps.sweeps"),
        **dict.fromkeys(["Run", "open_run"], "use.runs"),
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'capo_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"capo_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
