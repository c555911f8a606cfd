"""What a table's cells show about its columns: which belong to the item, which to the annotator, which to neither."""

import collections
from collections.abc import Hashable, Mapping, Sequence

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.roles import cells


class Contents:
    """
    Attributes:
        who: Each row's annotator, or its number if no column tells.
        items: Each row's item: its id, or else its text.
    """

    def __init__(self, table: Table, single: Mapping[str, str], inputs: Sequence[str], is_wide: bool) -> None:
        self._columns, rows = table.columns, range(len(table.numbers))
        self.who: Sequence[Hashable] = table.columns.get(single.get("annotator", ""), rows)
        self.items: Sequence[Hashable] = table.columns.get(single.get("item", ""), rows)
        self._has_ids = is_wide or len(set(self.items)) < len(rows)
        if not self._has_ids:
            free = inputs or [name for name in table.columns if name not in single.values()]
            texts = inputs or [name for name in free if cells.are_text(table.columns[name], len(rows) // 2)]
            if texts and self._shared(table.columns[finest := max(texts, key=self._shared_values)]):
                self.items = table.columns[finest]
        if "split" in single:
            self.items = list(zip(table.columns[single["split"]], self.items, strict=True))
        self.count, self.has_inputs = len(set(self.items)), bool(inputs)

    def varying(self, name: str) -> float:
        """Among items with several rows, the share in which a later row has another value than the first."""
        first: dict[Hashable, str] = {}
        repeated, varying = set(), set()
        for item, cell in zip(self.items, self._columns[name], strict=True):
            if item in first:
                repeated.add(item)
            if first.setdefault(item, cell) != cell and cell:
                varying.add(item)
        return len(varying) / max(len(repeated), 1)

    def is_text(self, name: str) -> bool:
        return cells.are_text(self._columns[name], len(self.items) if self.varying(name) > 0.5 else self.count)

    def is_trait(self, name: str) -> bool:
        """The same on all of an annotator's rows, and either named for annotators or different among them."""
        pairs = {pair for pair in zip(self.who, self._columns[name], strict=True) if pair[1]}
        is_fixed = len(pairs) == len(dict(pairs)) and len(set(self.who)) < len(self.who)
        return is_fixed and (names.is_about_person(name) or self.varying(name) > 0)

    def is_of_the_item(self, name: str) -> bool:
        """Without ids, one text can be in several items. What tells those apart leaves their annotators together."""
        if self._has_ids or not self.varying(name):
            return self.varying(name) <= (0.5 if self.is_text(name) else 0)
        finer = list(zip(self.items, self._columns[name], strict=True))
        return self._shared(finer) >= self._shared(self.items) * (0.5 if self.is_text(name) else 1)

    def could_be_annotator(self, name: str, author: str) -> bool:
        """It has `author` among others, or its values come back in other items and hardly ever within one."""
        column = self._columns[name]
        if {author.casefold()} < {cell.casefold() for cell in set(column) if cell}:
            return True
        pairs = len(set(zip(self.items, column, strict=True)))
        is_once_each = self.count < pairs >= 0.95 * len(column)
        return is_once_each and len(set(column)) < len(column) and not self.is_text(name)

    def _shared(self, groups: Sequence[Hashable]) -> int:
        """How many annotators each group has beyond its first, in all."""
        return len(set(zip(groups, self.who, strict=True))) - len(set(groups))

    def _shared_values(self, name: str) -> int:
        people = collections.Counter(cell for cell, _ in set(zip(self._columns[name], self.who, strict=True)))
        return sum(count > 1 for count in people.values())
