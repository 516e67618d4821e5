"""Named experiments: Esper's own, and users' files from anywhere."""

from hydra.core.config_store import ConfigStore

from esper.errors import ConfigError
from esper.files import full_path, read_yaml
from esper.presets import CONF_DIR

# A wheel carries them inside conf/, though not as a Hydra group; a checkout has them alongside it.
_PACKED = CONF_DIR / "experiments"
FOLDER = _PACKED if _PACKED.is_dir() else CONF_DIR.parent / "experiments"


def ready_experiments() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def offer_experiment(choice: str) -> str:
    """Make a name, or a path to a YAML file, known to Hydra, and return its name there."""
    is_file = choice.lower().endswith((".yaml", ".yml"))
    if not is_file and choice not in ready_experiments():
        for name in ready_experiments():  # for Hydra to list, unless --config-dir has the choice
            offer_experiment(name)
        return choice
    path = full_path(choice) if is_file else FOLDER / f"{choice}.yaml"
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} is no experiment: it must be a mapping of settings.")
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in path.stem)
    name = f"my_{name}" if is_file else name  # never hidden by a ready one
    ConfigStore.instance().store(name, content, group="experiment", package="_global_")
    return name
