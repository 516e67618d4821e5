"""This module writes a TensorBoard event file."""

import socket
import textwrap
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from esper.errors import legible
from esper.files import cannot_write


def plain_markdown(text: str) -> str:
    """Format text as a Markdown code block, so that TensorBoard shows it literally."""
    return textwrap.indent(legible(text), "    ")


class EventFile:
    """This class writes TensorBoard events to a new file, flushing after each one.

    `SummaryWriter` writes from a thread, where a full disk would be a traceback, and where curves
    might not be on disk before the checkpoint that follows them.
    """

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a run's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("wb")
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def start_at(self, step: int) -> None:
        """Begin the file, and tell TensorBoard to drop earlier files' events from `step` on."""
        self._write(file_version="brain.Event:2")
        self._write(step=step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add(self, step: int, summaries: Iterable[Summary]) -> None:
        """Write TensorBoard `Summary` messages of any kind at `step`."""
        for each in summaries:
            self._write(step=step, summary=each)

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Write each scalar's value at `step`, under its TensorBoard tag."""
        values = [Summary.Value(tag=tag, simple_value=each) for tag, each in scalars.items()]
        self.add(step, [Summary(value=values)])

    def add_text(self, step: int, tag: str, text: str) -> None:
        """Write a text entry at `step`, which TensorBoard shows literally and not as Markdown."""
        self.add(step, [summary.text(tag, plain_markdown(text))])

    def close(self) -> None:
        """Close the file without flushing, which would fail again on a full disk."""
        self._file.raw.close()

    def _write(self, **fields: Any) -> None:
        record = event_pb2.Event(wall_time=time.time(), **fields)
        try:
            RecordWriter(self._file).write(record.SerializeToString())
            self._file.flush()
        except OSError as error:
            raise cannot_write(self._path, error) from None
