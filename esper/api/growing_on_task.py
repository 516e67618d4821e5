"""What `esper-grow` does: one episode on a task, and all the files that it takes to use it."""

from dataclasses import asdict, replace
from pathlib import Path

import torch

from esper.api.comparing import with_verdict
from esper.api.growing import new_episode, play, result_of
from esper.api.grown import GrowthResult
from esper.config import GrowConfig, HardwareConfig, PolicyConfig
from esper.errors import EsperError
from esper.files import fresh_folder_name, full_path, write_json
from esper.kasmina.grown import as_grown
from esper.leyline.reports import Metrics
from esper.nissa.callbacks import Callbacks
from esper.nissa.console import plain_console
from esper.run_folder import locked
from esper.tasks.registry import load_task
from esper.workers.memory import Workload, check_memory
from esper.workers.placement import place

GROWTH_FORMAT = 2  # the config of 1 has fewer keys, and its steps no FLOPs
GROWTH_FILE, MODEL_FILES = "growth.json", ("grown.pt", "grown.pt2", "ungrown.pt", "ungrown.pt2")


def grow_on_task(config: GrowConfig) -> None:
    folder = full_path(config.out or f"outputs/{fresh_folder_name('grown')}")
    (device,) = place(HardwareConfig(devices=[config.device] if config.device else None), 1).devices
    task, console = load_task(config.task), plain_console()
    check_memory(task, HardwareConfig(devices=[device], workers=1), Workload(envs=1, episodes=1))
    task = task.to(torch.device(device))
    own = config.policy_kwargs
    policy = PolicyConfig(config.policy, kwargs=own) if own else config.policy
    episode = new_episode(task, policy, config, config.trust, score_test=True)
    files, callbacks = task.files_for_use(), Callbacks(config.callbacks)
    with locked(folder):
        for name in (*MODEL_FILES, GROWTH_FILE, *files):
            if (folder / name).exists():
                raise EsperError(f"This would overwrite {folder / name}. Choose another out=.")
        before = episode.score(task.scoring("validation"))
        trace = play(episode, before, console, folder, callbacks)
        result = result_of(episode)
        scores = {"before": before, "after": trace.validation, "test": trace.test}
        files[GROWTH_FILE] = {
            "format": GROWTH_FORMAT,
            "config": {key: value for key, value in asdict(config).items() if key != "trust"},
            "measure": task.objective.measure,
            "slots": result.slots,
            **{name: _recorded(score) for name, score in scores.items() if score},
            "history": [asdict(record) for record in result.history],
        }
        for name, content in files.items():
            write_json(folder / name, content)
        console.print(f"Wrote {_write_model(result, folder / 'grown.pt')}")
        if not config.compare:
            return

        result.model.to(task.device)  # the files are safe, whatever becomes of the comparison
        verdict = with_verdict(result, episode, config, lambda: task, console).comparison
        assert verdict
        write_json(folder / GROWTH_FILE, files[GROWTH_FILE] | {"comparison": verdict.to_dict()})
        if verdict.keep == "ungrown":
            twin = replace(result, model=as_grown(verdict.ungrown.model))
            console.print(f"The one to keep is {_write_model(twin, folder / 'ungrown.pt')}")


def _recorded(score: Metrics) -> dict[str, float]:
    return {name: value for name, value in asdict(score).items() if value is not None}


def _write_model(result: GrowthResult, path: Path) -> Path:
    """Its weights, and beside them its export, whose path is returned."""
    result.model.cpu()  # so that the weights open on any machine
    result.save(path)
    return result.export(path.with_suffix(".pt2"))
