"""A user's config file and the modules beside it, which launchers carry to their workers as they were at the launch."""

import importlib
import linecache
import pathlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from capo_jax import storage
from capo_jax.storage import Record


def run(path: pathlib.Path) -> dict[str, Any]:
    """Like a script, it can import the modules beside it. They come last, so that none hides a library."""
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    return runpy.run_path(str(path))


def pack(config: pathlib.Path, code: Sequence[str]) -> Record:
    """For sweep.json. `code` is the text of each file that registers something which the sweep uses."""
    if config.suffix == ".json":
        return {key: value for key, value in storage.read_json(config).items() if key in ("code", "modules")}
    if not code:
        return {}
    own = _text(config)  # It runs last, since it may set values in the modules that it imports.
    modules = {path.as_posix(): _text(config.resolve().parent / path) for path in _imported(config.resolve().parent)}
    return {"code": [*(text for text in code if text != own), own], "modules": dict(sorted(modules.items()))}


def unpack(stored: Record) -> None:
    """Registers all that was packed."""
    if not stored.get("code"):
        return
    modules = stored.get("modules", {})
    folder = storage.cache_folder("registered") / storage.digest(modules)
    for name, text in modules.items():
        storage.write_text(folder / name, text)
    sys.path.insert(0, str(folder))  # Before the current folder, where the originals may since have been edited.
    importlib.invalidate_caches()
    names = {text: _module_name(pathlib.Path(name)) for name, text in modules.items()}
    for text in stored["code"]:
        if text in names:
            importlib.import_module(names[text])
        else:
            storage.write_text(copy := folder / f"{storage.digest(text)}.py", text)
            runpy.run_path(str(copy))


def _imported(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """The files that were imported from it. Those of an environment that merely lies inside it have other names."""
    for name, module in list(sys.modules.items()):
        stem = pathlib.Path(*name.split("."))
        if stem.parts[0] != "capo_jax" and (file := getattr(module, "__dict__", {}).get("__file__")):
            for path in pathlib.Path(f"{stem}.py"), stem / "__init__.py":
                if (folder / path).is_file() and (folder / path).resolve() == pathlib.Path(file).resolve():
                    yield path


def _module_name(path: pathlib.Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def _text(path: pathlib.Path) -> str:
    linecache.checkcache(str(path))
    return "".join(linecache.getlines(str(path)))
