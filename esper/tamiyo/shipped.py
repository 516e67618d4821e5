"""The trained policies that come with Esper, by name."""

from pathlib import Path

from esper.errors import ConfigError

FOLDER = Path(__file__).parents[1] / "pretrained"
SHIPPED = ("pretrained", "pretrained-0.1")
FIRST_TOPOLOGIES = ("cnn", "transformer")  # version 0.1 has a policy for each


def shipped_policy(name: str, topology: str) -> Path:
    if name == "pretrained":
        return FOLDER / "slotwise.pt"
    if topology not in FIRST_TOPOLOGIES:
        raise ConfigError(
            f"The policy {name} grows only {' and '.join(FIRST_TOPOLOGIES)} slots, and this "
            f'model\'s are {topology}. Use policy="pretrained".'
        )
    return FOLDER / f"{topology}.pt"
