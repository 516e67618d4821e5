"""The settings as Hydra's structured configs, which the files in `conf/` start from."""

from dataclasses import field, fields, make_dataclass

from hydra.core.config_store import ConfigStore

from esper.config.commands import EvalConfig, GrowConfig
from esper.config.composer import SCHEMA_PREFIX
from esper.config.naming import register_resolvers
from esper.config.spellings import KEY_OF_FIELD
from esper.config.training import COMMAND_KEYS, TrainingConfig

# The same fields, types and defaults, under their keys.
TrainSchema = make_dataclass(
    "TrainSchema",
    [
        (
            KEY_OF_FIELD.get(item.name, item.name),
            item.type,
            field(default=item.default, default_factory=item.default_factory),
        )
        for item in fields(TrainingConfig)
    ]
    + [(key, str | None, None) for key in COMMAND_KEYS],
    namespace={"__module__": __name__},
)


def register() -> None:
    schemas = {"schema": TrainSchema, "eval_schema": EvalConfig, "grow_schema": GrowConfig}
    for name, schema in schemas.items():
        ConfigStore.instance().store(SCHEMA_PREFIX + name, schema, provider="esper")
    register_resolvers()
