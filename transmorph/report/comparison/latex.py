"""LaTeX for the tables of a comparison, and a document that includes them with the figures."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import batched

from transmorph.report.comparison.figures import RenderedFigure
from transmorph.report.comparison.tables import ResultTable, TableCell, replace_unprintable

_MAX_VALUE_COLUMNS = 6  # A wider table is split.
_MAX_FLOAT_ROWS = 40  # A longer table is a longtable, which continues on the next page.
_MAX_UNWRAPPED_CHARACTERS = 32  # Of the first column.
_EM_PER_CHARACTER = 0.6
_PACKAGES = "\\usepackage[T1]{fontenc}\n\\usepackage{array,booktabs,longtable}\n"
_GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathrm{o} pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`-"},  # They would extend a preceding \\, or form ligatures.
    **{
        chr(code): f"$\\{name}$"
        for code, name in enumerate(_GREEK_COMMANDS.split(), ord("\N{GREEK SMALL LETTER ALPHA}"))
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "±": r"$\pm$",
    "\N{EN DASH}": r"\textendash{}",
}
_T1_CHARACTERS = "ßæÆøØœŒłŁðÐþÞđĐ°µ\N{MULTIPLICATION SIGN}\N{EM DASH}\N{RIGHT SINGLE QUOTATION MARK}"
_LATIN_EXTENDED_A_END = "\u017f"
_MINUS_SIGN = re.compile(r"\{-\}(?=\d)")


def escape_latex(text: str) -> str:
    """Escape text so that LaTeX prints it literally.

    Args:
        text: any text.

    Returns:
        LaTeX source. pdfLaTeX prints the code point of a character that it lacks; LuaLaTeX and XeLaTeX use the font.
    """
    return "".join(map(_escape_character, unicodedata.normalize("NFC", replace_unprintable(text))))


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    is_latin = character < _LATIN_EXTENDED_A_END and unicodedata.normalize("NFD", character)[0].isascii()
    if is_latin or character in _T1_CHARACTERS:
        return character
    return f"{{\\ifdefined\\Umathchar {character}\\else[U+{ord(character):04X}]\\fi}}"


def format_latex_table(table: ResultTable) -> str:
    """Format a table for `\\input`.

    Args:
        table: the table.

    Returns:
        One `table` or `longtable` environment for each group of columns that fits a page.
    """
    groups = batched(range(1, len(table.header)), _MAX_VALUE_COLUMNS)
    environments = [_format_environment(table, [0, *columns], index) for index, columns in enumerate(groups)]
    return "".join(f"% {line}\n" for line in ("It needs:", *_PACKAGES.splitlines())) + "\n".join(environments)


def _format_environment(table: ResultTable, columns: list[int], part_index: int) -> str:
    names = [row[0].text for row in table.rows]
    max_length = max(_MAX_UNWRAPPED_CHARACTERS, *(len(word) for name in names for word in name.split()))
    wrapped_column = rf">{{\raggedright\arraybackslash}}p{{{_EM_PER_CHARACTER * max_length:.0f}em}}"
    alignment = (wrapped_column if max(map(len, names)) > max_length else "l") + "l" * (len(columns) - 1)
    titles = " & ".join(escape_latex(table.header[column]) for column in columns)
    header = [r"\toprule", rf"{titles} \\", r"\midrule"]
    body = [" & ".join(_format_cell(row[column], column > 1) for column in columns) + r" \\" for row in table.rows]
    label = f"tab:{table.name}" + f"-{part_index + 1}" * bool(part_index)
    caption = rf"\caption{{{escape_latex(table.caption)}}}\label{{{label}}}"
    style = r"\footnotesize\setlength{\tabcolsep}{4pt}"
    if len(body) <= _MAX_FLOAT_ROWS:
        lines = [r"\begin{table}[htbp]", r"\centering", caption, r"\smallskip", style]
        lines += [
            rf"\begin{{tabular}}{{{alignment}}}",
            *header,
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    else:
        lines = [rf"\begingroup{style}\setlength{{\LTcapwidth}}{{\linewidth}}", rf"\begin{{longtable}}{{{alignment}}}"]
        lines += [rf"{caption} \\", *header, r"\endfirsthead", *header, r"\endhead", r"\bottomrule", r"\endfoot"]
        lines += [*body, r"\end{longtable}", r"\endgroup"]
    return "\n".join(lines) + "\n"


def _format_cell(cell: TableCell, is_numeric: bool) -> str:
    text = _MINUS_SIGN.sub("$-$", escape_latex(cell.text)) if is_numeric else escape_latex(cell.text)
    return (rf"\textbf{{{text}}}" if cell.is_best else text) + "$^{*}$" * cell.is_significant


def format_latex_document(tables: Sequence[ResultTable], figures: Sequence[RenderedFigure]) -> str:
    """Format a complete document.

    Args:
        tables: those that were written to `NAME.tex`.
        figures: those that were written to `NAME.pdf`.

    Returns:
        The LaTeX source.
    """
    lines = [r"\documentclass{article}", _PACKAGES.strip(), r"\usepackage[margin=15mm]{geometry}"]
    lines += [r"\usepackage{graphicx}", r"\begin{document}", *(rf"\input{{{table.name}}}" for table in tables)]
    size = r"width=\linewidth,height=0.85\textheight,keepaspectratio"
    for figure in figures:
        lines.append(r"\clearpage" * (figure is figures[0]))
        for page in range(1, len(figure.svg_pages) + 1):
            lines += [
                r"\begin{figure}[htbp]",
                r"\centering",
                rf"\includegraphics[page={page},{size}]{{{figure.name}.pdf}}",
            ]
            lines += [rf"\caption{{{escape_latex(figure.caption)}}}", r"\end{figure}"]
    return "\n".join([*lines, r"\end{document}", ""])
