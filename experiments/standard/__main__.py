"""Runs one of the studies of starting small, and prints its tables.

Scores are kept in files, so a study can be stopped and run again.
"""

import argparse
from pathlib import Path

from joblib import parallel_config

from experiments.standard import choosing, score, small_images, waking

STUDIES = {
    each.__name__.rpartition(".")[2]: each for each in (score, choosing, waking, small_images)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("outputs/standard"))
    arguments = parser.parse_args()
    with parallel_config(n_jobs=-1):
        STUDIES[arguments.study].main(arguments.out)
