"""Markdown tables, printed row by row."""


def format_row(*cells: object) -> str:
    """Return a table row, with floats rounded to three decimals."""
    return f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in cells)} |"


def format_header(*titles: str) -> str:
    """Return a blank line, the row of column titles and the delimiter row."""
    return f"\n{format_row(*titles)}\n{'|---' * len(titles)}|"


def print_header(*titles: str) -> None:
    """Start a table on standard output."""
    print(format_header(*titles), flush=True)


def print_row(*cells: object) -> None:
    """Append a row to the table on standard output."""
    print(format_row(*cells), flush=True)
