"""Which columns enter the prompt: those that the config, a layout or a usual name declares, or the only text left."""

from collections.abc import Sequence

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.roles import cells
from capo_jax.data.files.roles.contents import Contents

INPUT, TRAIT = "input", "annotator trait"
ANSWER, TEXT, CATEGORY = "differs among an item's annotators", "text with no input's name", "not named as an input"
_PARTS_ITEMS = "tells items with one text apart"

# Words in the name of a text that annotators probably did not see.
_UNSEEN = {"label", "labels", "gold", "golden", "majority", "truth", "consensus", "prediction", "suggestion"}
_UNSEEN |= {"explanation", "rationale", "justification", "notes", "note", "remarks", "comments", "feedback"}
_UNSEEN |= {"instructions", "guidelines"}


def declared(table: Table, free: Sequence[str]) -> list[str]:
    usual = (name for name in free if name in table.inputs or names.is_usual_input(name))
    return [n for n in usual if any(table.columns[n]) and n not in table.answers and n not in table.ignored]


def kind_of(table: Table, name: str, contents: Contents) -> str:
    """Why a column is no input, unless it is the only text."""
    column = table.columns[name]
    if name == table.roles.get("trait"):
        return TRAIT
    if name in table.ignored or name in table.answers:
        return table.ignored.get(name, ANSWER)
    if not (some := cells.values(column)):
        return "empty"
    if contents.is_trait(name):
        return TRAIT
    if not contents.is_of_the_item(name):
        return ANSWER
    if names.words(name)[-1] in ("id", "index"):
        return "an id"
    if contents.varying(name) and not contents.is_text(name):
        return _PARTS_ITEMS
    if cells.hold_no_words(some):
        return "numbers, times, flags or lists"
    is_text = contents.is_text(name) and (len(some) > 1 or contents.count == 1)
    return TEXT if is_text and 2 * sum(map(bool, column)) >= contents.count else CATEGORY


def choose(table: Table, known: list[str], kinds: dict[str, str], contents: Contents) -> tuple[list[str], str]:
    """The inputs. If they are only a guess, also the cause."""
    others = [name for name, kind in kinds.items() if kind in (TEXT, _PARTS_ITEMS)]
    likely = {*known, *(name for name in others if _UNSEEN.isdisjoint(names.words(name)))} or set(others[:1])
    found = [name for name in table.columns if name in likely]
    answers = [name for name in known if not (table.layout or contents.is_of_the_item(name))]
    if answers and len(answers) < len(found):
        return [name for name in found if name not in answers], f"{answers[0]!r} has an input's name, but {ANSWER}"
    if not found:
        found = [name for name, kind in kinds.items() if kind == CATEGORY and _UNSEEN.isdisjoint(names.words(name))]
        return found, "no column holds the items' text (data.input_columns)"
    is_only_text = not known and [kinds[name] for name in others] == [TEXT]
    if others and not (is_only_text or (table.layout and all(kinds[name] == TEXT for name in others))):
        return found, f"nothing says whether {others[0]!r} belongs in the prompt (data.input_columns)"
    return found, ""
