"""A run's curves, for TensorBoard."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

from esper.leyline.events import Event, RoundFinished


class TensorBoardSink:
    def __init__(self, run_dir: Path) -> None:
        self._writer = SummaryWriter(str(run_dir))

    def __call__(self, event: Event) -> None:
        if isinstance(event, RoundFinished):
            for tag, value in _scalars(event).items():
                self._writer.add_scalar(tag, value, event.record.round)
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _scalars(event: RoundFinished) -> dict[str, float]:
    result = asdict(event.record)
    del result["round"]
    result["twin_quality"] = fmean(episode.twin.validation.quality for episode in event.episodes)
    result["reward"] = fmean(map(sum, event.rewards))
    update = {name if "/" in name else f"ppo/{name}": value for name, value in event.update.items()}
    return {f"result/{name}": value for name, value in result.items()} | update
