"""`esper.train`."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from esper.config import TrainingConfig
from esper.files import fresh_folder_name
from esper.leyline.events import Event, RoundRecord, Sink, final_gain
from esper.nissa.console import ConsoleSink
from esper.nissa.tensorboard import TensorBoardSink
from esper.simic.environment import load_world
from esper.simic.hardware import place
from esper.simic.learners import make_learner
from esper.simic.run_folder import claim
from esper.simic.vectorized import train_ppo_vectorized


@dataclass(frozen=True)
class TrainingResult:
    run_dir: Path
    history: list[RoundRecord]

    @property
    def gain(self) -> float:
        """The mean validation gain of the last 10 rounds, or of a short run's second half."""
        return final_gain(self.history)


def train(
    config: TrainingConfig, *, run_dir: str | os.PathLike[str] | None = None, quiet: bool = False
) -> TrainingResult:
    """Run `config`, and write its files to `run_dir`, by default a new folder under `outputs/`."""
    config = TrainingConfig.from_dict(config.to_dict())  # fields may have been set since its check
    placement = place(config.hardware, config.n_envs)
    world = load_world(config)
    learner = make_learner(world)
    folder = Path(run_dir or f"outputs/{fresh_folder_name()}").expanduser()
    claim(folder, config)
    with ExitStack() as stack:
        sinks: list[Sink] = [stack.enter_context(closing(TensorBoardSink(folder)))]
        if not quiet:
            sinks.append(stack.enter_context(closing(ConsoleSink())))

        def emit(event: Event) -> None:
            for sink in sinks:
                sink(event)

        return TrainingResult(folder, train_ppo_vectorized(world, learner, placement, folder, emit))
