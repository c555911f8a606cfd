"""Qualtrics: under the header stand a row of the questions' wording and a row of their ids."""

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError


def without_headers(table: Table, options: ReadOptions) -> Table:
    """Any other table stays as it is. A workbook has no row of ids."""
    has_ids = any(cell.startswith('{"ImportId"') for column in table.columns.values() for cell in column[1:2])
    count = 2 if has_ids else int(table.columns.get("ResponseId", [])[:1] == ["Response ID"])
    if count and not (options.input_columns or any(map(names.is_usual_input, table.columns))):
        raise CapoError(
            f"{table.name} is a Qualtrics export. With a row for each person, its items stand only in the questions' "
            "wording, which is not read: save a row for each annotation. If a column holds the items' text, name it "
            f"with data.input_columns. {table.samples()}"
        )
    for column in table.columns.values():
        del column[:count]
    table.numbers = table.numbers[count:]
    return table
