"""This module writes a run's curves, sample episodes and hyperparameters to TensorBoard."""

from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from esper.config import flattened
from esper.errors import legible
from esper.files import as_yaml
from esper.leyline.events import (
    Anomaly,
    Event,
    RoundFinished,
    RoundRecord,
    RunStarted,
    final_gain,
)
from esper.nissa.event_file import EventFile
from esper.nissa.figures import to_png
from esper.nissa.scalars import OBJECTIVE, round_scalars
from esper.nissa.timeline import draw_timeline, timeline_of

PICTURES = 10  # sample episodes drawn per run, at least 10 rounds apart, since drawing is slow


class TensorBoardSink:
    """This class logs a training run's events to a TensorBoard file in the run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self._file = EventFile(run_dir)
        self._history: list[RoundRecord] = []
        self._rounds = 0
        self._counts: set[str] = set()  # tags of counts, which are 0 in a round that lacks them

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted():
                self._start(event)
            case RoundFinished():
                self._round(event)
            case Anomaly():
                self._file.add_text(event.round, f"anomalies/{event.kind}", event.message)

    def close(self) -> None:
        """Close the event file."""
        self._file.close()

    def _start(self, event: RunStarted) -> None:
        self._history, self._rounds = list(event.history), event.settings["rounds"]
        self._file.start_at(first := len(event.history) + 1)
        settings = flattened(event.settings)
        simple = {
            k: v if isinstance(v, int | float) else legible(str(v)) for k, v in settings.items()
        }
        # `add_hparams` would log a second run and fix the order of the columns. Without it,
        # TensorBoard shows the columns in which runs differ first.
        _, hparams, _ = summary.hparams(simple, {})
        self._file.add(first, [hparams])
        self._file.add_text(first, "config", as_yaml(dict(event.settings)))

    def _round(self, event: RoundFinished) -> None:
        number = event.record.round
        self._history.append(event.record)
        scalars = round_scalars(event) | {OBJECTIVE: final_gain(self._history)}
        self._counts |= {tag for tag in scalars if tag.startswith(("4_", "5_"))}
        self._file.add_scalars(number, dict.fromkeys(self._counts, 0.0) | scalars)
        apart = max(self._rounds // PICTURES, 10)
        if (self._rounds - number) % apart == 0 or (number == 1 and self._rounds > apart):
            _add_sample_episode(self._file, event)


def _add_sample_episode(file: EventFile, event: RoundFinished) -> None:
    episode = event.episodes[0]
    title = f"Round {event.record.round}, environment 0: gain {episode.gain:+.2f}"
    figure = draw_timeline(timeline_of(episode), title)
    width, height = (round(100 * side) for side in figure.get_size_inches())
    image = Summary.Image(height=height, width=width, encoded_image_string=to_png(figure))
    rows = [f"{'step':>4}  {'confidence':>10}  {'action':76}  reason"]
    for number, step in enumerate(episode.trace.steps):
        parts = step.decision.action.to_dict().items()
        action = " ".join(v if isinstance(v, str) else f"{head}={v}" for head, v in parts)
        rows.append(
            f"{number:4}  {step.decision.confidence:10.2f}  {action:76}  {step.decision.reason}"
        )
    picture = Summary(value=[Summary.Value(tag="7_sample_episode/timeline", image=image)])
    texts = {"decisions": "\n".join(rows), "generated_text": episode.trace.sample}
    file.add(event.record.round, [picture])
    for name, text in texts.items():
        if text:
            file.add_text(event.record.round, f"7_sample_episode/{name}", text)
