"""Independent random streams, each named by the run's seed and its purpose."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    NETWORK = 0
    HOSTS = 1
    ENVIRONMENTS = 2
    WEIGHTS = 3
    BATCHES = 4
    SEEDS = 5
    POLICY = 6
    WARM_START = 7
    SEARCH = 8
    EVALUATION = 9
    VARIANTS = 10


def derive(seed: int, stream: Stream, *path: int) -> int:
    state = np.random.SeedSequence(seed, spawn_key=(stream, *path)).generate_state(1, np.uint64)
    return int(state[0]) >> 1
