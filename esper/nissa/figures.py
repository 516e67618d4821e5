"""This module makes Matplotlib figures without a window or any global state."""

import io
from typing import TYPE_CHECKING

from esper.errors import legible

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """Make an empty figure, with its size given in inches."""
    from matplotlib.figure import Figure  # slow to load, so not before it is needed

    return Figure(figsize=(width, height), layout="constrained")


def plain_label(text: str) -> str:
    """Escape a label for Matplotlib, where `$` starts math and a leading `_` hides the label."""
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + legible(text).replace("$", r"\$")


def to_png(figure: "Figure") -> bytes:
    """Render a figure as a PNG."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
