"""The package's part of a step's name: the syntax trees of the definitions that the step can reach.

A definition is a top-level function, class or constant, or a method. A method is reached when its class is, and some
reached code names it. Comments, docstrings, logging and the text of errors are left out.
"""

import ast
import collections
import functools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from capo_jax import storage
from capo_jax.errors import CapoError

Root = tuple[str, str]  # (module, name). With no module, the name of an attribute.

_PACKAGE = pathlib.Path(__file__).parents[1]
# Read now, beside the imports, since a file may be edited while a sweep runs.
_PATHS = {
    ".".join(("capo_jax", *path.relative_to(_PACKAGE).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in _PACKAGE.rglob("*.py")
}
_SOURCES = {module: path.read_bytes() for module, path in _PATHS.items()}

# These say how a result is reached and kept, and never what it is.
_PLUMBING = (
    *("console", "errors", "progress", "storage", "steps", "models.hub"),
    *("training.checkpoints", "training.hosts", "training.placement", "training.tracking", "training.watchdog"),
    "training.attention_check",
)
# A step has the one entry of these that it uses among its fields.
_TABLES = ("models.families", "training.losses")
_ENTRY = "run"

_used: set[str] = set()


class Code(NamedTuple):
    digest: str
    kind: str  # Equal for steps that start from the same definitions, whatever those now say.
    files: dict[str, str]  # The digest of each file's part, which tells a user what has changed.


class _Definition(NamedTuple):
    text: str
    names: frozenset[tuple[str, str]]  # Each name that it reads, with the attribute that it takes of that, if any.
    attributes: frozenset[str]


class _Module(NamedTuple):
    nodes: dict[str, list[ast.stmt]]  # By the name that they bind. Those that bind none are under "".
    imports: dict[str, str]


def defines(module: str, name: str) -> bool:
    return module in _SOURCES and name in _parse(_SOURCES[module]).nodes


@functools.cache
def reached(roots: frozenset[Root]) -> Code:
    texts = collections.defaultdict(list)
    for (module, name, _), own in sorted(definitions_reached(roots).items()):
        texts[module].append(f"{name} {own.text}")
    _used.update(texts)
    files = {_PATHS[module].relative_to(_PACKAGE).as_posix(): storage.digest(own) for module, own in texts.items()}
    whole = storage.digest(sorted(text for own in texts.values() for text in own))
    return Code(whole, storage.digest(sorted(name for _, name in roots)), files)


def definitions_reached(roots: frozenset[Root]) -> dict[tuple[str, str, str], _Definition]:
    """By module, name and method."""
    attributes = {_ENTRY, *(name for module, name in roots if not module)}
    found: dict[tuple[str, str, str], _Definition] = {}
    waiting = [(module, name, "") for module, name in roots if module]
    methods: set[tuple[str, str, str]] = set()
    while waiting:
        if (key := waiting.pop()) not in found:
            module, name, _ = key
            own = found[key] = _definitions(module, name)[key[2]]
            attributes |= own.attributes
            methods |= {(module, name, method) for method in _definitions(module, name) if method}
            targets = filter(None, (_resolve(module, *read) for read in own.names | {("", "")}))
            waiting += [(*target, "") for target in targets if target[0] == module or _is_followed(target[0])]
        if not waiting:
            waiting = [key for key in methods - found.keys() if key[2] in attributes]
    return found


def check_unedited(sure: set[str]) -> None:
    """Python may hold either version of a file that was edited after the import, so no name would be sure.

    Modules that are loaded and unedited join `sure`, so that an edit while a sweep runs does not stop it.
    """
    for module in sorted(_SOURCES.keys() - sure):
        then, now = _SOURCES[module], _PATHS[module].read_bytes() if _PATHS[module].exists() else b""
        if now == then:
            sure.update({module} & sys.modules.keys())
        elif module in _used and _text(_stripped(now)) != _text(_stripped(then)):
            raise CapoError(f"{_PATHS[module]} was edited after Python loaded capo_jax. Start Python again.")


@functools.cache
def _is_followed(module: str) -> bool:
    inside = module.removeprefix("capo_jax.")
    return inside not in (*_PLUMBING, *_TABLES) and inside.partition(".")[0] not in _PLUMBING


@functools.cache
def _resolve(module: str, name: str, attribute: str) -> Root | None:
    """The definition in the package that `name.attribute` stands for in `module`."""
    own = _parse(_SOURCES[module])
    if name in own.nodes:
        return module, name
    target = own.imports.get(name, "")
    if target in _SOURCES:
        return _resolve(target, attribute, "") if attribute else None
    home, _, inside = target.rpartition(".")
    return _resolve(home, inside, attribute) if home in _SOURCES else None


@functools.cache
def _definitions(module: str, name: str) -> dict[str, _Definition]:
    """Of one top-level name: its own under "", and those of its methods."""
    nodes, parts = _parse(_SOURCES[module]).nodes[name], collections.defaultdict[str, list](list)
    for node in nodes:
        if isinstance(node, ast.ClassDef) and not _extends_a_library(module, node):
            parts[""] += [*node.decorator_list, *node.bases, *node.keywords]
            for inner in node.body:
                is_method = isinstance(inner, ast.FunctionDef) and not inner.name.startswith("__")
                parts[getattr(inner, "name", "") if is_method else ""].append(inner)
        else:
            parts[""].append(node)
    return {part: _define(module, own) for part, own in parts.items()}


def _define(module: str, nodes: list[ast.AST]) -> _Definition:
    names, attributes = set(), set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        match node:
            case ast.Name(id=name):
                names.add((name, ""))
            case ast.Attribute(value=value, attr=attribute):
                attributes.add(attribute)
                names |= {(value.id, attribute)} if isinstance(value, ast.Name) else set()
            case ast.Constant(value=str(text)) if text.isidentifier():  # As in getattr, or a quoted annotation.
                attributes.add(text)
    imports = _parse(_SOURCES[module]).imports
    libraries = {imports[name] for name, _ in names if not imports.get(name, "capo_jax").startswith("capo_jax")}
    return _Definition(_text([nodes, sorted(libraries)]), frozenset(names), frozenset(attributes))


def _extends_a_library(module: str, node: ast.ClassDef) -> bool:
    """Then the library may call any of its methods, as Flax calls `setup`."""

    def bases() -> Iterator[bool]:
        for base in node.bases:
            name, _, attribute = ast.unparse(base).partition("[")[0].partition(".")
            if found := _resolve(module, name, attribute):
                own = _parse(_SOURCES[found[0]]).nodes[found[1]][0]
                yield isinstance(own, ast.ClassDef) and _extends_a_library(found[0], own)
            else:
                yield not _parse(_SOURCES[module]).imports.get(name, "").startswith("typing.")

    return any(bases())


@functools.cache
def _parse(source: bytes) -> _Module:
    tree, nodes, imports = _stripped(source), collections.defaultdict[str, list](list), dict[str, str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {each.asname or each.name.partition(".")[0]: home + each.name for each in node.names}
    for statement in (each for each in tree.body if not isinstance(each, ast.Import | ast.ImportFrom)):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bound = [statement.name]
        else:
            bound = [n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign)
        for name in bound if bound and is_definition else ["", *bound]:
            nodes[name].append(statement)
    return _Module(dict(nodes), imports)


class _Strip(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        match node.value:
            case ast.Constant() | ast.Call(func=ast.Attribute(value=ast.Name(id="log"))):
                return None
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(node.exc.func if isinstance(node.exc, ast.Call) else node.exc)


def _stripped(source: bytes) -> ast.Module:
    return _Strip().visit(ast.parse(source))


def _text(node: Any) -> str:
    """Unlike `ast.dump`, it leaves out empty fields, which each version of Python adds to."""
    if isinstance(node, list):
        return f"[{','.join(map(_text, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_text(value)}" for name, value in ast.iter_fields(node) if value is not None and value != [])
    return f"{type(node).__name__}({','.join(fields)})"
