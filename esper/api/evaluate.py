"""Defines `esper.evaluate`, which compares a trained growth policy with baseline policies."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from esper.config import (
    POLICY_KINDS,
    EvalConfig,
    HeuristicConfig,
    PolicyConfig,
    TrainingConfig,
    overlay,
)
from esper.config.presets import study_of
from esper.config.registry import POLICIES, trusted
from esper.errors import ConfigError, note_once
from esper.evaluation.baselines import HeavyTamiyo, Traces, fresh_hosts, play_all, usual_recipe
from esper.evaluation.comparison import compare, describe_behaviour
from esper.evaluation.plain import play_plain
from esper.evaluation.records import EVAL_FORMAT, save_evaluation
from esper.evaluation.tuning import Plans, Rehearsal, best_plans, tuned_heuristic
from esper.files import full_path, read_yaml
from esper.leyline.traces import of_usual_measure
from esper.nissa.comparison import draw_comparison, print_comparison
from esper.nissa.console import plain_console, progress_bar
from esper.nissa.report.printing import print_runs
from esper.runs.folder import holds_run, read_result
from esper.runs.provenance import read_provenance
from esper.runs.state import state_of
from esper.runs.sweep_plan import run_folders
from esper.simic.scenario import NO_SIZING, Scenario, check_scenario, load_scenario, scenario_on
from esper.tamiyo.agents import AgentPolicy
from esper.tamiyo.baselines import RandomTamiyo
from esper.tamiyo.fit import PolicyFit
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.policy_file import read_policy
from esper.tamiyo.recipes import SizedRecipe, recipe_entries, recipe_for
from esper.tamiyo.resolver import BASELINES, resolve_policy
from esper.tasks.fingerprint import fingerprint
from esper.tasks.images.task import ImageTask
from esper.tasks.recorded.task import RecordedTask
from esper.tasks.resizing import can_resize
from esper.tasks.task import StoredTask
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place
from esper.workers.pool import Pool, open_pool

RunPath = str | os.PathLike[str]
# Settings that affect only how a policy is trained.
_OF_LEARNING = (
    *("seed", "rounds", "envs", "group_size", "share_seed_weights", "memory_size"),
    *("ppo", "ppo_epochs", "entropy_anneal_rounds", "rewards", "policy", "learner"),
    *("features", "use_telemetry", "telemetry", "trainer", "callbacks", "logger"),
    "required_plugins",
)
# Settings that affect only how a host grows, and so not the baselines that never grow.
_OF_GROWING = (
    *("slots", "max_seeds", "advance", "gates"),
    *("blueprints", "offered_blueprints", "unseen_rate"),
)
_UNGROWN = ("never", "plain")
# Settings of a task that leave its examples and their splits as they are.
_BESIDE_THE_DATA = (
    *("host", "batch_size", "batches_per_step", "step_val_size", "flip", "shift", "data_dir"),
    *("optimizer", "lr", "momentum", "weight_decay"),
)


def evaluate(
    run: RunPath | Sequence[RunPath] | AgentPolicy,
    *,
    episodes: int = EvalConfig.episodes,
    seed: int = EvalConfig.seed,
    deterministic: bool = EvalConfig.deterministic,
    recipe: str | os.PathLike[str] | None = None,
    task: str | Mapping[str, Any] | None = None,
    heuristic: Mapping[str, Any] | None = None,
    hardware: str | Mapping[str, Any] = "auto",
    budget: str | None = None,
    tuning_hosts: int = EvalConfig.tuning_hosts,
    trust: Sequence[str] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare a trained module-adding policy with baselines, by their models' test scores.

    Args:
        run: The folder of a run with a learned policy or one of your own; or of a sweep; or a
            list of those. Several runs are also compared with one another. Or an outside agent,
            from `as_policy`; it meets fresh hosts of its environment's kind, or the held-out ones
            of the recorded runs, and no file is written.
        episodes: How many hosts every policy grows.
        seed: The random seed that fixes those hosts.
        deterministic: Take the likeliest actions, and do not sample.
        recipe: A recipe's file, to compare in place of the one that is searched for.
        task: The name of another task, or settings to lay over the run's own.
        heuristic: Settings to lay over the run's `policy.heuristic`. If any then differs from
            its default, the heuristic is not tuned.
        hardware: A group's name, or `hardware.` settings.
        budget: `"compute"` or `"batches"`, in place of the run's own.
        tuning_hosts: How many hosts the heuristic and the seeds of recipes are tuned on. With 0
            nothing is tuned, and there is no oracle.
        trust: The `_target_`s outside Esper that the run names. No other is imported.
        quiet: Print nothing.

    Returns:
        What is written to the run's `eval.json`. For a sweep or a list, that of each run, by name.
    """
    given = {"episodes": episodes, "seed": seed, "deterministic": deterministic, "recipe": recipe}
    options = EvalConfig.build({"budget": budget, "tuning_hosts": tuning_hosts, **given})
    changes = {"task": task or {}, "hardware": hardware, "policy": {"heuristic": heuristic or {}}}
    console = plain_console(quiet)
    if isinstance(run, AgentPolicy):
        scenario = load_scenario(_changed(run.config, changes, options), episodes)
        return evaluate_run(run, scenario, options, Baselines(), trust, quiet)
    named = [run] if isinstance(run, str | os.PathLike) else run
    if any(isinstance(each, AgentPolicy) for each in named):
        raise ConfigError("Evaluate one agent at a time. With the same seed, their hosts agree.")
    paths = [full_path(each) for each in named]
    folders = runs_to_evaluate(paths, console.print)
    configs = {name: _config(each, changes, options, trust) for name, each in folders.items()}
    for name, config in configs.items():
        _check_run(folders[name], config, options, trust)
    if isinstance(run, str | os.PathLike) and paths == [*folders.values()]:
        (config,) = configs.values()
        scenario = load_scenario(config, episodes)
        _check_same_data(paths[0], scenario, task)
        return evaluate_run(paths[0], scenario, options, Baselines(), trust, quiet)

    evaluations: dict[str, Any] = {}
    for names in on_the_same_hosts(configs):
        first, shared = load_scenario(configs[names[0]], episodes), BaselineCache()
        for name in names:
            console.print(f"Evaluating {name} ({len(evaluations) + 1} of {len(folders)}).")
            # The first run's hardware, or `auto` might choose otherwise, and round differently.
            config = replace(configs[name], hardware=first.hardware)
            scenario = scenario_on(first.task, config, episodes, first.choice.ran_on)
            _check_same_data(folders[name], scenario, task)
            with shared.of(config) as baselines:
                evaluations[name] = evaluate_run(
                    folders[name], scenario, options, baselines, trust, True
                )
        print_runs({name: evaluations[name] for name in names}, console)
    console.print("Wrote eval.json and eval.png in each run. esper-report sums them up over seeds.")
    return evaluations


def _config(
    run_dir: Path, changes: dict[str, Any], options: EvalConfig, trust: Sequence[str]
) -> TrainingConfig:
    """Return a saved run's config, with the evaluation's task and hardware overrides applied."""
    config, task = _changed(read_result(run_dir)[0], changes, options), changes["task"]
    named = task.get("host", {}).get("_target_") if isinstance(task, Mapping) else None
    config.task.host.check_trusted(trusted(trust, named))
    return config


def _changed(run: TrainingConfig, changes: dict[str, Any], options: EvalConfig) -> TrainingConfig:
    trained, task = run.to_dict(), changes["task"]
    study = study_of(task) if isinstance(task, str) else {}
    base = overlay({**trained, "hardware": {}, "chunk_length": None}, study)
    config = TrainingConfig.from_dict(overlay(base, changes))
    config.budget = options.budget or config.budget
    if isinstance(task, str) or "dataset" in task:  # that task's own host is meant
        config.vary_hosts = False
    config.task.data_dir = config.task.data_dir or trained["task"]["data_dir"]
    return config


def _check_run(
    run_dir: Path, config: TrainingConfig, options: EvalConfig, trust: Sequence[str]
) -> None:
    """Raise an error if a run cannot be evaluated, due to a bad config or an unreadable file."""
    check_scenario(config, options.episodes)
    if config.policy.is_users:
        POLICIES.configured(config.policy.name, config.policy.kwargs, POLICY_KINDS)
    else:
        read_policy(run_dir, trust)
    if options.recipe:
        read_yaml(Path(options.recipe))


def _check_same_data(
    run_dir: Path, scenario: Scenario, changes: str | Mapping[str, Any] | None
) -> None:
    """Refuse a user's table or images that now load otherwise, unless other data was asked for.

    With other splits, the test score could be of examples that the policy was rewarded on.
    """
    settings, task = scenario.config.task, scenario.task
    is_asked = isinstance(changes, str) or not set(changes or ()) <= set(_BESIDE_THE_DATA)
    if is_asked or settings.dataset not in ("table", "images") or not isinstance(task, StoredTask):
        return
    if (earlier := read_provenance(run_dir)) and earlier.data != fingerprint(task):
        key = "path" if settings.path else "train"
        raise ConfigError(
            f"{run_dir} was trained on other splits or inputs than its data gives now. Either the "
            f"files have changed, or Esper {earlier.launches[0].version} read them otherwise. "
            f"To evaluate on them as they are read now, add task.{key}={getattr(settings, key)}"
        )


def _random_with_fewer_blueprints(
    run_dir: Path, scenario: Scenario, trust: Sequence[str]
) -> dict[str, PolicyFactory]:
    """Return a random baseline limited to the module kinds the policy knows, if it lacks any."""
    fit = None if scenario.config.policy.is_users else read_policy(run_dir, trust).fit
    space = scenario.host.space
    if not isinstance(fit, PolicyFit) or len(fit.blueprints) == len(space.blueprints):
        return {}
    return {"random": partial(RandomTamiyo, replace(space, blueprints=tuple(fit.blueprints)))}


@dataclass
class Baselines:
    """Keeps the baselines' tuning and episodes, for other runs in the same scenario to reuse."""

    traces: Traces = field(default_factory=dict)
    heuristic: HeuristicConfig | None = None
    plans: Plans | None = None


def _tune(
    kept: Baselines, scenario: Scenario, options: EvalConfig, pool: Pool, hosts: list[EpisodeSpec]
) -> None:
    """Find the best plans and, unless its settings were given, the best heuristic."""
    config, host, few = scenario.config, scenario.host, options.tuning_hosts
    # Tuning reads no test score. But where models are drawn, `score_test` draws held-out ones.
    same_hosts = [replace(each, score_test=config.hosts_are_drawn) for each in hosts]
    rehearsal = Rehearsal(pool, same_hosts, config.rent_weight)
    kept.plans = best_plans(rehearsal, host, scenario.setup.most_rungs, few, len(hosts))
    if config.policy.heuristic == HeuristicConfig():
        kept.heuristic = tuned_heuristic(rehearsal, host, few)


def evaluate_run(
    run: Path | AgentPolicy,
    scenario: Scenario,
    options: EvalConfig,
    kept: Baselines,
    trust: Sequence[str] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare one policy with baselines, and return the result, which a run keeps too."""
    config, host, setup = scenario.config, scenario.host, scenario.setup
    placement = place(scenario.hardware, options.episodes)
    own = {"learned": resolve_policy(run, host, trust, options.deterministic).factory}
    run_dir = run if isinstance(run, Path) else None
    own |= _random_with_fewer_blueprints(run_dir, scenario, trust) if run_dir else {}
    recipe = recipe_for(host, Path(options.recipe)) if options.recipe else None

    console = plain_console(quiet)
    hosts = fresh_hosts(options.episodes, options.seed, scenario.task)
    console.print(scenario.summary, *scenario.choice.reasons, sep="\n")
    if scenario.why_no_sizing:
        note_once(f"warning: {NO_SIZING.format(scenario.why_no_sizing)}")
    with (
        open_pool(setup, scenario.hardware, placement, console.print) as pool,
        progress_bar(console) as bar,
    ):
        if options.tuning_hosts and not kept.plans:
            tuning = bar.add_task("tuning the baselines", total=None)
            _tune(kept, scenario, options, pool, hosts)
            bar.remove_task(tuning)
        heuristic = kept.heuristic or config.policy.heuristic
        policies = {name: scenario.policy(name) for name in BASELINES} | {"heavy": HeavyTamiyo}
        policies["heuristic"] = scenario.policy(PolicyConfig("heuristic", heuristic=heuristic))
        if plans := kept.plans:
            policies |= {"recipe": plans.overall.player, "oracle": plans.oracle(hosts)}
        if recipe:
            policies["recipe"] = recipe.player(host.varies)
        unplayed = {k: each for k, each in policies.items() if k not in {*kept.traces, *own}}
        advance = partial(bar.advance, bar.add_task("hosts", total=options.episodes))
        is_live = not isinstance(scenario.task, RecordedTask)
        played = play_all(own | unplayed, pool, hosts, advance, is_live)
        kept.traces |= {name: played[name] for name in unplayed}
        traces = {"learned": played["learned"], **kept.traces} | played
        if can_resize(scenario.task) and "plain" not in traces:
            bar.add_task("plain hosts", total=None)
            flattens = isinstance(scenario.task, ImageTask) and not config.task.host.flatten
            traces["plain"] = play_plain(pool, hosts, traces, config, flattens)
            if config.budget == "compute":  # or else its compute depends on the policy
                kept.traces["plain"] = traces["plain"]
    recipe = recipe or (usual_recipe(traces["recipe"]) if plans else None)
    evaluation = {
        "format": EVAL_FORMAT,
        "episodes": options.episodes,
        "seed": options.seed,
        "mode": "deterministic" if options.deterministic else "sampled",
        "budget": config.budget,
        "rounds": len(read_result(run_dir)[1]) if run_dir else None,
        "measure": of_usual_measure(traces["learned"])[0].measure.value,
        "ran_on": asdict(scenario.choice.ran_on),
        "task": asdict(config.task),
        "tuning_hosts": options.tuning_hosts,
        "heuristic": asdict(heuristic),
        **(_about("recipe", recipe) if recipe else {}),
        **_about("replay", usual_recipe(traces["learned"])),
        **compare(traces, setup, config.rent_weight),
        "behaviour": describe_behaviour(traces["learned"], policies["heuristic"]),
    }
    if run_dir:
        save_evaluation(run_dir, evaluation, draw_comparison(evaluation))
    print_comparison(evaluation, console)
    if run_dir:
        console.print(f"Wrote eval.json and eval.png in {run_dir}.")
    return evaluation


def _about(name: str, recipe: SizedRecipe) -> dict[str, Any]:
    return {name: recipe_entries(recipe.actions), f"{name}_start": recipe.start}


def runs_to_evaluate(paths: Sequence[Path], say: Callable[[str], None]) -> dict[str, Path]:
    """Return the folders of the runs to evaluate, by name.

    From a folder of several runs, it takes those that have finished and have a learned policy.
    """
    found = []
    for path in paths:
        inside = [each for each in run_folders(path) if each != path]
        if not inside or (holds_run(path) and not read_result(path)[0].dual_ab):
            if not _has_policy(read_result(path)[0]):
                raise ConfigError(
                    f"{path} has no policy to judge. Name a run with policy=lstm or slotwise."
                )
            found.append(path)
            continue
        for run_dir, state in ((each, state_of(each)) for each in inside):
            if not (state.config and state.is_finished):
                say(f"Leaving out {run_dir}, which has not finished.")
            elif not _has_policy(state.config):
                say(f"Leaving out {run_dir}, which has policy={state.config.policy.name}.")
            elif not state.config.dual_ab:  # its arms are among the others
                found.append(run_dir)
    if not found:
        raise ConfigError(
            "There is no finished run to judge. Name a run with policy=lstm or slotwise."
        )
    common = os.path.commonpath([each.parent for each in found])
    return {each.relative_to(common).as_posix(): each for each in found}


def on_the_same_hosts(configs: Mapping[str, TrainingConfig]) -> list[list[str]]:
    """Group the names of runs that are evaluated on identical models, and so can be paired."""
    sets = defaultdict(list)
    for name, config in configs.items():
        sets[_without(config, (*_OF_LEARNING, *_OF_GROWING))].append(name)
    return list(sets.values())


class BaselineCache:
    """Caches the baseline policies' results, so that evaluating several runs computes each once."""

    def __init__(self) -> None:
        self._ungrown: Traces = {}
        self._by_rules: dict[str, Baselines] = defaultdict(Baselines)

    @contextmanager
    def of(self, config: TrainingConfig) -> Iterator[Baselines]:
        """Yield the cached baseline results that fit a run's settings, and keep any it adds."""
        baselines = self._by_rules[f"{_without(config, _OF_LEARNING)} {config.policy.heuristic}"]
        baselines.traces |= self._ungrown
        yield baselines
        self._ungrown = {name: own for name, own in baselines.traces.items() if name in _UNGROWN}


def _has_policy(config: TrainingConfig) -> bool:
    return config.policy.kind.rewarded or config.policy.is_users


def _without(config: TrainingConfig, keys: Sequence[str]) -> str:
    return json.dumps({k: v for k, v in asdict(config).items() if k not in keys})
