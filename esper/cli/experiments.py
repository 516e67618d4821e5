"""Named experiments: Esper's own, and users' files from anywhere."""

from esper.cli.yaml_files import offer_file
from esper.config.composer import CONF_DIR
from esper.files import full_path

# A wheel carries them inside conf/, though not as a Hydra group; a checkout has them alongside it.
_PACKED = CONF_DIR / "experiments"
FOLDER = _PACKED if _PACKED.is_dir() else CONF_DIR.parent / "experiments"


def ready_experiments() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def offer_experiment(choice: str) -> str:
    """Make a name, or a path to a YAML file, known to Hydra, and return its name there."""
    if choice.lower().endswith((".yaml", ".yml")):
        return offer_file(full_path(choice), "experiment", "my_")  # never hidden by a ready one
    # Any other name may be in --config-dir. If it is not, Hydra lists these.
    for name in [choice] if choice in ready_experiments() else ready_experiments():
        offer_file(FOLDER / f"{name}.yaml", "experiment")
    return choice
