"""This module names the trained policy that comes with Esper."""

from pathlib import Path

SHIPPED = {"pretrained": Path(__file__).parents[1] / "pretrained" / "slotwise.pt"}
