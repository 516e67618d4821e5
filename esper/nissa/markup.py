"""A user's text for the places that would read it as markup. For Rich, see `plain_console`."""

import textwrap

from esper.errors import legible


def plain_markdown(text: str) -> str:
    """For TensorBoard's text: a code block."""
    return textwrap.indent(legible(text), "    ")


def plain_label(text: str) -> str:
    """For matplotlib, to which `$` opens mathtext, and a leading `_` hides a legend's entry."""
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + legible(text).replace("$", r"\$")
