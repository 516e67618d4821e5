"""A run in TensorBoard: curves, a sample episode, the config and a row of HParams."""

import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from esper.config import flattened
from esper.files import cannot_write
from esper.leyline.events import (
    Anomaly,
    Event,
    RoundFinished,
    RoundRecord,
    RunStarted,
    final_gain,
)
from esper.nissa.figures import to_png
from esper.nissa.markup import plain_markdown
from esper.nissa.scalars import OBJECTIVE, round_scalars
from esper.nissa.timeline import draw_timeline, timeline_of
from esper.terminal import legible

PICTURES = 10  # in a long run, and 10 rounds apart in a short one, since drawing takes time


class TensorBoardSink:
    """Writes the event file itself. `SummaryWriter` writes from a thread, where a full disk
    would be a traceback, and a round's curves might not be on disk before its checkpoint."""

    def __init__(self, run_dir: Path) -> None:
        # TensorBoard reads a run's files in the order of their names.
        self._path = run_dir / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = self._path.open("wb")
        self._history: list[RoundRecord] = []
        self._rounds = 0
        self._counts: set[str] = set()  # curves of things that may not happen in a round

    def __call__(self, event: Event) -> None:
        try:
            match event:
                case RunStarted():
                    self._start(event)
                case RoundFinished():
                    self._round(event)
                case Anomaly():
                    self._add(event.round, [_text(f"anomalies/{event.kind}", event.message)])
            self._file.flush()
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def close(self) -> None:
        self._file.raw.close()  # all is flushed, unless the disk is full, which has been said

    def _start(self, event: RunStarted) -> None:
        self._history, self._rounds = list(event.history), event.settings["rounds"]
        self._write(file_version="brain.Event:2")
        # Readers drop all that an interrupted run wrote from this step on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(step=len(event.history) + 1, session_log=restart)
        settings = flattened(event.settings)
        simple = {
            k: v if isinstance(v, int | float) else legible(str(v)) for k, v in settings.items()
        }
        # `add_hparams` would make a second run for them, and fix the columns. Left to work the
        # columns out, TensorBoard puts those in which the runs differ first.
        _, hparams, _ = summary.hparams(simple, {})
        config = _text("config", yaml.safe_dump(dict(event.settings), sort_keys=False))
        self._add(len(event.history) + 1, [hparams, config])

    def _round(self, event: RoundFinished) -> None:
        number = event.record.round
        self._history.append(event.record)
        scalars = round_scalars(event) | {OBJECTIVE: final_gain(self._history)}
        self._counts |= {tag for tag in scalars if tag.startswith(("4_", "5_"))}
        values = (dict.fromkeys(self._counts, 0.0) | scalars).items()
        self._add(
            number, [Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values])]
        )
        apart = max(self._rounds // PICTURES, 10)
        if (self._rounds - number) % apart == 0 or (number == 1 and self._rounds > apart):
            self._add(number, _sample_episode(event))

    def _add(self, step: int, summaries: Iterable[Summary]) -> None:
        for each in summaries:
            self._write(step=step, summary=each)

    def _write(self, **fields: Any) -> None:
        record = event_pb2.Event(wall_time=time.time(), **fields)
        RecordWriter(self._file).write(record.SerializeToString())


def _sample_episode(event: RoundFinished) -> list[Summary]:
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
    return [picture, *(_text(f"7_sample_episode/{k}", text) for k, text in texts.items() if text)]


def _text(tag: str, text: str) -> Summary:
    return summary.text(tag, plain_markdown(text))
