"""The style of a comparison's figures, and their rendering to PDF and SVG."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from transmorph.errors import InputWarning
from transmorph.report.comparison.tables import replace_unprintable

FIGURE_WIDTH_INCHES = 7.1  # Two columns of a journal.
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.5,
    "ytick.major.width": 0.5,
    "legend.frameon": False,
    "savefig.dpi": 300,
    "text.parse_math": False,  # A dollar sign in a name would start a formula.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.hashsalt": "transmorph",  # Otherwise the element IDs are random.
}


class RenderedFigure(NamedTuple):
    """A figure of one or more pages.

    Attributes:
        name: the stem of its file name.
        title: its heading on the page.
        caption: plain text.
        pdf: the content of the PDF file.
        svg_pages: each page as an SVG document.
    """

    name: str
    title: str
    caption: str
    pdf: bytes
    svg_pages: list[bytes]


@contextmanager
def apply_figure_style() -> Iterator[None]:
    """Set the style in which figures are created and rendered, and merge the warnings about missing glyphs."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        yield
    characters = set()
    for warning in caught:
        if match := re.match(r"Glyph (\d+) .*missing from", str(warning.message)):
            characters.add(chr(int(match[1])))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if characters:
        message = f"The figures' font lacks {''.join(sorted(characters)):.20}. Set font.family in a matplotlibrc file."
        warnings.warn(message, InputWarning, stacklevel=3)


def wrap_label(text: str, width: int, max_lines: int = 2) -> str:
    """Wrap a user's `text` to `max_lines` lines of `width` characters. A longer one loses its middle."""
    text, max_length = replace_unprintable(text), width * max_lines
    if len(text) > max_length:  # Names often differ only at their end, as in left and right.
        text = f"{text[: max_length // 2]}…{text[-(max_length - 1) // 2 + 1 :]}"
    # textwrap breaks a word only after a hyphen, but the names of atlases also join words with underscores.
    lines = [""]
    for word in re.split(r"(?<=[ _-])", text):
        if lines[-1] and len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return "\n".join(textwrap.fill(line, width) for line in lines)


def render_figure(name: str, title: str, caption: str, pages: Iterable[Figure]) -> RenderedFigure:
    """Render a figure, reproducibly.

    Args:
        name, title, caption: as in `RenderedFigure`.
        pages: the Matplotlib figure of each page.

    Returns:
        The figure in both formats.
    """
    svg_pages, pdf_buffer = [], io.BytesIO()
    with PdfPages(pdf_buffer, metadata={"CreationDate": None}) as pdf:
        for page in pages:
            pdf.savefig(page)
            page.set_layout_engine("none")  # The layout is reused.
            page.savefig(svg_buffer := io.BytesIO(), format="svg", metadata={"Date": None})
            svg_pages.append(svg_buffer.getvalue())
    return RenderedFigure(name, title, caption, pdf_buffer.getvalue(), svg_pages)
