"""Formats plain-text tables."""

import io
from collections.abc import Sequence

_MAX_WIDTH = 1 << 24  # So that no cell wraps.


def format_table(rows: Sequence[Sequence[object]], left_aligned_count: int = 1) -> str:
    """Left-aligns the first `left_aligned_count` columns, and right-aligns the others."""
    from rich.console import Console
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(justify="left" if index < left_aligned_count else "right")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(file=io.StringIO(), width=_MAX_WIDTH, markup=False, emoji=False)
    lines = console.render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
