"""`trainer.`: what runs the rounds."""

from dataclasses import dataclass
from typing import Any, ClassVar

from esper.config.parts import Part
from esper.config.schema import setting


@dataclass
class TrainerConfig(Part):
    prefix: ClassVar[str] = "trainer."
    built_in: ClassVar[str] = "esper.Trainer"
    _target_: str | None = setting(built_in, "What runs the rounds; yours is a subclass of it.")
    kwargs: dict[str, Any] = setting({}, "Your _target_: its keyword arguments.")
