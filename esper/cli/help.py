"""This module builds each command's `--help` text from the settings' own descriptions."""

from esper.cli.arguments import EVAL, GROW, TRAIN, Command
from esper.cli.config_files import ready_experiments
from esper.config.commands import TRUST
from esper.config.presets import GROUPS, options
from esper.config.schema import spec_of
from esper.config.spellings import ALIAS_OF

_INTRODUCTION = """\
usage: esper-train [key=value ...]

Teach Tamiyo, a recurrent policy, to grow a network while it trains.

  esper-train preset=digits                     about a minute, with nothing to download
  esper-train preset=cifar10 rounds=50 envs=8   the main job
  esper-train task=images task.path=photos      on your own images
  esper-train -m preset=digits seed=1,2,3       a sweep

There are two loops.
  Inner: an environment trains one fresh host for episode_length steps. A step is one
    decision by Tamiyo, some minibatches of training, and a validation.
  Outer: a round runs envs environments to their end, then PPO updates Tamiyo from those
    envs × episode_length transitions.
More envs enrich each update without adding updates. Only more rounds add updates.
"""
_EVAL_INTRODUCTION = """\
usage: esper-eval run=DIR [run=DIR ...] [key=value ...]

Run a saved policy and the baselines on the same fresh hosts, and score them on the test
split. Prints a table, and writes eval.json and eval.png in the run's folder.
Several runs, or a sweep's folder, are also compared with one another.
"""
_GROW_INTRODUCTION = """\
usage: esper-grow [key=value ...]

Train one model while a policy that is already trained grows it. Prints how good it was
before and after, and writes grown.pt2, which runs without Esper.

  esper-grow task=digits
  esper-grow task=images task.path=photos
  esper-grow task=text task.path=notes.txt task.host._target_=my.module.Net
"""
_PLUGINS = "Modules or .py files that register parts of your own, such as a task or a reward."
_BLUEPRINTS = "The settings of your own blueprints: blueprints.kwargs.NAME.*."
_CALLBACKS = "Callbacks of your own: callbacks.names, and callbacks.kwargs.NAME.*."
_CLOSING = """\
Later wins: defaults, the preset, config_json, the command line.
Keys inside a section take a dot, as in task.batch_size=64 or hardware.workers=4.

  --cfg job                print every key and its value, then stop
  --config-dir DIR         also look in DIR for presets, tasks and other groups
  --config-name NAME       start from NAME.yaml there, such as one that --cfg job printed
  -m                       sweep over values that are separated by commas
  --hydra-help             list Hydra's own flags
"""


def train_help() -> str:
    """Return the text of `esper-train --help`."""
    groups = {
        group: ", ".join(options(group)) for group in ("preset", *GROUPS, "launcher", "sweeper")
    }
    groups["experiment"] = ", ".join([*ready_experiments(), "or the path of a YAML file"])
    keys = _top_level_keys(TRAIN)
    keys["ppo.*"] = "PPO's own settings, such as ppo.lr."
    keys["telemetry.*"] = "How much is logged about a PPO update, usually and after an anomaly."
    keys["trainer.*"] = "What runs the rounds: trainer._target_ and trainer.kwargs."
    keys["features.*"] = "Features of your own: features.names, and features.kwargs.NAME.*."
    keys["blueprints.*"] = _BLUEPRINTS
    keys["callbacks.*"] = _CALLBACKS
    keys["resume"] = "Go on with this folder's run or sweep. Only rounds and hardware may change."
    keys["config_json"] = "A JSON file of settings, such as a run's config.json."
    keys["trust"] = TRUST
    keys["plugins"] = _PLUGINS
    keys["hydra.run.dir"] = "The run's folder; by default a new one under outputs/."
    tables = {"Groups": groups, "Keys": keys, "Other spellings": ALIAS_OF}
    return "\n".join([_INTRODUCTION, *(_table(*each) for each in tables.items()), _CLOSING])


def eval_help() -> str:
    """Return the text of `esper-eval --help`."""
    keys = _top_level_keys(EVAL)
    keys["task"] = f"Evaluate on another task: {', '.join(options('task'))}."
    keys["heuristic.*"] = "Change the run's policy.heuristic.* for this comparison."
    keys["plugins"] = _PLUGINS
    keys["trust"] = TRUST
    keys["hardware"] = ", ".join(options("hardware"))
    return "\n".join([_EVAL_INTRODUCTION, _table("Keys", keys)])


def grow_help() -> str:
    """Return the text of `esper-grow --help`."""
    keys = _top_level_keys(GROW)
    keys["task"] = ", ".join(options("task"))
    keys["task.*"] = "The data, the host and its training, such as task.path or task.host.width."
    keys["blueprints.*"] = _BLUEPRINTS
    keys["callbacks.*"] = _CALLBACKS
    keys["plugins"] = _PLUGINS
    keys["resume"] = "Go on with the unfinished run in this folder. Only device may change."
    return "\n".join([_GROW_INTRODUCTION, _table("Keys", keys)])


def _top_level_keys(command: Command) -> dict[str, str]:
    return {key: spec_of(item).help for key, item in command.settings.items() if "." not in key}


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return f"{title}:\n" + "".join(f"  {key:{width}}  {text}\n" for key, text in rows.items())
