"""This module runs workers in subprocesses.

They are plain subprocesses and not `multiprocessing`'s, so that a user's script needs no
`if __name__ == "__main__"`, and so that a launcher's own worker can have them too.
"""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from esper.errors import EsperError
from esper.leyline.traces import EpisodeTrace
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.workers.base import MALLOC, ONE_THREAD, InlineWorker, Worker, WorkerLostError

HEARTBEAT = "a step is done"
START_SECONDS = 120  # extra time for the first step, which has to import PyTorch


@contextmanager
def process_workers(setup: EpisodeSetup, hang_seconds: float) -> Iterator[Callable[[str], Worker]]:
    """Save the training setup to a temporary file, and yield a factory of worker subprocesses."""
    with tempfile.TemporaryDirectory(prefix="esper-") as folder:
        path = Path(folder) / "setup.pt"
        try:
            torch.save(setup, path, pickle_module=cloudpickle)
        except (OSError, RuntimeError) as error:
            raise EsperError(
                f"Cannot write the workers' data to {folder} ({error}). Free space or set TMPDIR."
            ) from None
        yield partial(ProcessWorker, path, hang_seconds)


class ProcessWorker:
    """Executes training runs in a subprocess, and kills that subprocess if it hangs."""

    def __init__(self, setup_path: Path, hang_seconds: float, device: str) -> None:
        self._hang_seconds = hang_seconds
        self._warm = self._hung = False
        search_path = os.pathsep.join(map(str, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(setup_path), device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**MALLOC, **os.environ, **ONE_THREAD, "PYTHONPATH": search_path},
            # Ctrl-C is for the parent, which then ends its workers. The flag is for Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def run(self, specs: Sequence[EpisodeSpec]) -> list[EpisodeTrace]:
        """Send training runs to the subprocess, wait for them, and return their records."""
        done, beat = threading.Event(), threading.Event()
        threading.Thread(target=self._kill_if_silent, args=(beat, done), daemon=True).start()
        try:
            _send(self._requests, specs)
            while (reply := pickle.loads(pickle.load(self._replies))) == HEARTBEAT:
                self._warm = True
                beat.set()
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self._process.kill()
            cause = f"its process ended with code {self._process.wait()}"
            hang = f"it hung for hardware.hang_seconds={self._hang_seconds:g}"
            raise WorkerLostError(hang if self._hung else cause) from None
        finally:
            done.set()
            beat.set()
        if isinstance(reply, Exception):
            raise reply
        return list(reply)

    def _kill_if_silent(self, beat: threading.Event, done: threading.Event) -> None:
        while not done.is_set():
            if not beat.wait(self._hang_seconds + (0 if self._warm else START_SECONDS)):
                self._hung = True
                self._process.kill()
                return
            beat.clear()

    def close(self) -> None:
        """Kill the subprocess."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()


def _send(pipe: IO[bytes], message: Any) -> None:
    # Pickled twice, so that a message can be read off the pipe even if unpickling it fails.
    pickle.dump(cloudpickle.dumps(message), pipe)
    pipe.flush()


def _listen(requests: "queue.Queue[bytes]", setup_path: Path) -> None:
    """Queue the parent's requests, and exit when the parent dies and its pipe closes."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    shutil.rmtree(setup_path.parent, ignore_errors=True)
    os._exit(0)


def _serve(setup_path: Path, device: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, setup_path), daemon=True).start()
    # The parent wrote this file a moment ago, in a folder that only its user can open.
    worker = InlineWorker(torch.load(setup_path, mmap=True, weights_only=False), device)
    while True:
        request = requests.get()
        try:
            reply: Any = worker.run(pickle.loads(request), partial(_send, replies, HEARTBEAT))
        except EsperError as error:
            reply = error
        except Exception:
            reply = RuntimeError(f"An episode failed in a worker:\n{traceback.format_exc()}")
        with suppress(BrokenPipeError):  # the parent is gone, and `_listen` is about to notice
            _send(replies, reply)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2])
