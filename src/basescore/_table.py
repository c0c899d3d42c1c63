"""A table with text and HTML representations."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from basescore._pickling import Versioned

# Limit on printed rows, because notebooks render long tables slowly.
_MAX_ROWS = 2_000


class Table(Versioned, dict[str, list[Any]]):
    """A dict of columns by name that prints as a table. Any data frame library accepts it.

    `notes` are printed below it. Floats are printed to three decimals, except in the columns
    named in `exact`.
    """

    def __init__(
        self,
        headings: Sequence[str],
        rows: Iterable[Sequence[object]],
        notes: Sequence[str] = (),
        exact: Sequence[str] = (),
    ) -> None:
        columns = [list(column) for column in zip(*rows, strict=True)] or [[] for _ in headings]
        super().__init__(zip(headings, columns, strict=True))
        self.notes = notes
        self._exact = exact

    def __repr__(self) -> str:
        rows, notes = self._format_content()
        rows = [list(self.keys()), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [_format_text_row(row, widths) for row in rows]
        return "\n".join([*lines, *notes])

    def _repr_html_(self) -> str:
        rows, notes = self._format_content()
        header = _format_html_row(self.keys(), tag="th")
        body = "".join(_format_html_row(row, tag="td") for row in rows)
        footer = "<br>".join(escape(note) for note in notes)
        return f"<table><thead>{header}</thead><tbody>{body}</tbody></table><p>{footer}</p>"

    def _format_content(self) -> tuple[list[list[str]], list[str]]:
        """Return the formatted cells of the first `_MAX_ROWS` rows, and the notes."""
        rows = list(zip(*self.values(), strict=True))
        exact_mask = [heading in self._exact for heading in self]
        cells = [list(map(_format_cell, row, exact_mask, strict=True)) for row in rows[:_MAX_ROWS]]
        notes = list(self.notes)
        n_hidden = len(rows) - _MAX_ROWS
        if n_hidden > 0:
            notes.insert(0, f"... and {n_hidden} more rows.")
        return cells, notes


def _format_cell(cell: object, is_exact: bool) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, float):
        return str(cell)
    # "z" prints a negative zero without its sign.
    return f"{cell:z.15g}" if is_exact else f"{cell:z.3f}"


def _format_text_row(cells: Sequence[str], widths: Sequence[int]) -> str:
    """Return `cells` padded to `widths`: the first left-aligned, the others right-aligned."""
    first = cells[0].ljust(widths[0])
    others = [cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True)]
    return "  ".join([first, *others])


def _format_html_row(cells: Iterable[str], tag: str) -> str:
    content = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"
