"""`esper.evaluate`."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from esper.config import EvalConfig, TrainingConfig
from esper.files import full_path, write_atomically, write_json
from esper.nissa.comparison import draw_comparison, print_comparison
from esper.nissa.console import plain_console, progress_bar
from esper.presets import overlay
from esper.run_folder import check_host_is_named, read_result
from esper.simic.evaluation import compare, describe_behaviour, fresh_hosts, play_all
from esper.simic.hardware import place
from esper.simic.policies import BASELINES, policies_in
from esper.simic.policy_file import load_policy
from esper.simic.workers.pool import open_pool
from esper.simic.world import load_world
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import recipe_entries

EVAL_FORMAT = 1


def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: int = EvalConfig.episodes,
    seed: int = EvalConfig.seed,
    deterministic: bool = EvalConfig.deterministic,
    recipe: str | os.PathLike[str] | None = None,
    task: str | Mapping[str, Any] | None = None,
    heuristic: Mapping[str, Any] | None = None,
    hardware: str | Mapping[str, Any] = "auto",
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare a run's policy with the baselines, and return what is written to its `eval.json`.

    `task` is the name of another task, or settings to lay over the run's own. `heuristic` is
    laid over the run's `policy.heuristic`.
    """
    given = {"episodes": episodes, "seed": seed, "deterministic": deterministic, "recipe": recipe}
    options = EvalConfig.build({"run": run, **given})
    run_dir = full_path(run)
    trained = read_result(run_dir)[0].to_dict()
    changes = {"task": task or {}, "hardware": hardware, "policy": {"heuristic": heuristic or {}}}
    config = TrainingConfig.from_dict(overlay({**trained, "hardware": {}}, changes))
    if isinstance(task, str) or "dataset" in (task or {}):  # that task's own host is meant
        config.vary_hosts = False
    named = task.get("host", {}).get("_target_") if isinstance(task, Mapping) else None
    check_host_is_named(config, named, 'task={"host": {"_target_": ...}}')
    config.task.data_dir = config.task.data_dir or trained["task"]["data_dir"]
    world = load_world(config)
    placement = place(world.config.hardware, options.episodes)
    learned = partial(
        LearnedTamiyo,
        load_policy(run_dir, world),
        use_telemetry=world.config.use_telemetry,
        deterministic=options.deterministic,
    )
    rivals = policies_in(world)
    policies: dict[str, PolicyFactory] = {"learned": learned}
    policies |= {name: rivals.baseline(name) for name in BASELINES}
    about_recipe = {}
    if options.recipe:
        actions = rivals.recipe(options.recipe)
        policies["recipe"] = rivals.scripted(actions)
        about_recipe["recipe"] = recipe_entries(actions)

    console, hosts = plain_console(quiet), fresh_hosts(options.episodes, options.seed)
    console.print(world.summary)
    with open_pool(world, placement, console.print) as pool, progress_bar(console) as bar:
        advance = partial(bar.advance, bar.add_task("hosts", total=options.episodes))
        traces = play_all(policies, pool, hosts, advance)
    evaluation = {
        "format": EVAL_FORMAT,
        "episodes": options.episodes,
        "seed": options.seed,
        "mode": "deterministic" if options.deterministic else "sampled",
        "measure": world.task.objective.measure.value,
        "task": asdict(world.config.task),
        "heuristic": asdict(world.config.policy.heuristic),
        **about_recipe,
        **compare(traces, world, hosts),
        "behaviour": describe_behaviour(traces["learned"], policies["heuristic"]),
    }
    print_comparison(evaluation, console)
    write_json(run_dir / "eval.json", evaluation)
    write_atomically(run_dir / "eval.png", draw_comparison(evaluation))
    console.print(f"Wrote eval.json and eval.png in {run_dir}.")
    return evaluation
