"""Tables that read the same in a terminal and in a notebook."""

from __future__ import annotations

import abc
import html
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """`alignment` has "<" or ">" for each column."""

    header: Sequence[str]
    alignment: str
    rows: Sequence[Sequence[object]]

    def text(self) -> str:
        lines = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{side}{width}" for side, width in zip(self.alignment, widths, strict=True)]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def html(self) -> str:
        sides = [{"<": "left", ">": "right"}[side] for side in self.alignment]

        def line(tag: str, cells: Sequence[object]) -> str:
            parts = (
                f'<{tag} style="text-align: {side}">{html.escape(str(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"


class Displayed(abc.ABC):
    """Shows as lines of text and tables. All of the text is escaped."""

    @abc.abstractmethod
    def _parts(self) -> Sequence[str | Table]: ...

    def __repr__(self) -> str:
        return "\n".join(part if isinstance(part, str) else part.text() for part in self._parts())

    def _repr_html_(self) -> str:
        body = "".join(
            f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.html()
            for part in self._parts()
        )
        # Jupyter would typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
