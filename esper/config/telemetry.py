"""`telemetry.`: how much is recorded of an update."""

from dataclasses import dataclass
from typing import ClassVar

from esper.config.schema import Settings, setting

LEVELS = ("NORMAL", "DEBUG")


@dataclass
class TelemetryConfig(Settings):
    prefix: ClassVar[str] = "telemetry."
    level: str = setting("NORMAL", "How much is recorded of an update.", choices=LEVELS)
    anomaly_level: str = setting("DEBUG", "The level after an anomaly.", choices=LEVELS)
    anomaly_rounds: int = setting(3, "Rounds for which that lasts.", within=(0, 100_000))
