"""Saves checkpoints for `grow`, and defers Ctrl-C and SIGTERM until a batch has ended."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from esper.errors import ConfigError, EsperError
from esper.files import cannot_write, check_format, read_json, write_json
from esper.tensor_files import load_tensors, save_tensors

CHECKPOINT_FORMAT = 1
CALL_FILE = "call.json"
MOST_TIME = 0.05  # the share of a run's time that checkpoints may take
LONGEST_GAP = 300.0  # seconds without a checkpoint, within a long step


class Checkpoints:
    """Reads and writes the checkpoints of one `grow` call, in a folder tied to its settings."""

    def __init__(
        self,
        folder: Path,
        call: Mapping[str, Any],
        on_failure: Callable[[EsperError], None] | None = None,
    ) -> None:
        """Open the folder, and refuse it if a call with other settings wrote it.

        A write that fails is raised or, if there is an `on_failure`, handed to that.
        """
        self.folder, self._on_failure = folder, on_failure
        self._call = json.loads(json.dumps({"format": CHECKPOINT_FORMAT, **call}))
        self._saved_at, self._saving_seconds = time.perf_counter(), 0.0
        if stored := read_call(folder):
            for key, own in self._call.items():
                if stored.get(key) != own:
                    raise ConfigError(
                        f"The checkpoint in {folder} is of another call: its {key} is "
                        f"{stored.get(key)}, and this one's is {own}. Make them the same, "
                        "or choose another folder."
                    )

    def read(self, name: str) -> dict[str, Any] | None:
        """Return the state that was saved under a name, if there is one."""
        path = self._path(name)
        return load_tensors(path, CHECKPOINT_FORMAT) if path.exists() else None

    def write(self, name: str, state: Mapping[str, Any]) -> None:
        """Write a named checkpoint atomically, so that a failure leaves the earlier one whole."""
        started = time.perf_counter()
        try:
            self._begin()
            save_tensors({"format": CHECKPOINT_FORMAT, **state}, self._path(name))
        except EsperError as error:
            if self._on_failure is None:
                raise
            self._on_failure(error)
        self._saved_at = time.perf_counter()
        self._saving_seconds = self._saved_at - started

    def is_due(self, step_ended: bool) -> bool:
        """Tell whether enough time has passed since the last checkpoint to write another."""
        gap = max(self._saving_seconds / MOST_TIME, 0 if step_ended else LONGEST_GAP)
        return time.perf_counter() - self._saved_at >= gap

    def _begin(self) -> None:
        if not (self.folder / CALL_FILE).exists():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise cannot_write(self.folder, error) from None
            write_json(self.folder / CALL_FILE, self._call)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.checkpoint.pt"


def read_call(folder: Path) -> dict[str, Any] | None:
    """Return the settings of the `grow` call that wrote a checkpoint folder, or None."""
    if not (path := folder / CALL_FILE).exists():
        return None
    call = read_json(path)
    check_format(call.get("format") if isinstance(call, dict) else None, CHECKPOINT_FORMAT, path)
    return dict(call)


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Collect the first Ctrl-C or SIGTERM in a list, so that a loop can stop between two batches.

    A second one acts at once. A signal for which the program has its own handler is left to that.
    """
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    is_main = threading.current_thread() is threading.main_thread()
    taken = {
        n: handler for n, handler in usual.items() if is_main and signal.getsignal(n) == handler
    }
    received: list[int] = []

    def restore() -> None:
        for number, handler in taken.items():
            signal.signal(number, handler)

    def note(number: int, _frame: object) -> None:
        received.append(number)
        restore()

    for number in taken:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
