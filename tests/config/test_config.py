import copy
import json
import pickle
from dataclasses import fields, is_dataclass

import pytest

from esper import ConfigError, TrainingConfig
from esper.config import EvalConfig, GrowConfig, preset
from esper.config.presets import options

PRESETS = options("preset")


def sections(config):
    values = (getattr(config, item.name) for item in fields(config))
    return [config, *(each for value in values if is_dataclass(value) for each in sections(value))]


@pytest.mark.parametrize(
    "section",
    [*sections(TrainingConfig()), EvalConfig(), GrowConfig()],
    ids=lambda s: type(s).__name__,
)
def test_a_misspelt_attribute_is_refused_and_the_right_one_named(section):
    name = fields(section)[-1].name
    with pytest.raises(ConfigError, match=f"nearest valid one is '{section.prefix}{name}'"):
        setattr(section, f"{name}x", 1)
    assert not hasattr(section, f"{name}x")


def test_the_nearest_attribute_may_be_an_abbreviation_or_in_a_section():
    config = TrainingConfig()
    with pytest.raises(AttributeError, match=r"'ppo\.learning_rate'.* is 'ppo\.lr'"):
        config.ppo.learning_rate = 0.01
    with pytest.raises(ConfigError, match=r"is 'task\.batch_size'"):
        config.batch_size = 8


def test_a_config_survives_copy_and_pickle():
    config = preset("digits")
    assert (
        copy.copy(config) == copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config
    )


def test_the_bare_defaults():
    config = TrainingConfig()
    shape = (config.n_episodes, config.n_envs, config.max_epochs, config.chunk_length)
    assert shape == (100, 4, 25, 25)
    assert (config.ppo_updates_per_batch, config.lstm_hidden_dim) == (1, 128)
    assert (config.entropy_anneal_episodes, config.seed, config.hardware.amp) == (0, 42, False)
    ppo = config.ppo
    assert (ppo.lr, ppo.clip_ratio, ppo.gamma, ppo.gae_lambda) == (3e-4, 0.2, 0.995, 0.98)
    assert ppo.entropy_coef == 0.05


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_a_round_trip_through_json(name):
    assert TrainingConfig.from_dict(json.loads(json.dumps(preset(name).to_dict()))) == preset(name)


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("cifar10")])
def test_cifar_presets_keep_the_shape_of_a_run(name):
    config = preset(name)
    shape = (config.n_episodes, config.n_envs, config.max_epochs, config.lstm_hidden_dim)
    assert shape == (100, 4, 10 if config.start_small else 25, 128)


def test_the_stable_preset_is_more_careful():
    usual, stable = preset("cifar10"), preset("cifar10_stable")
    assert stable.ppo.lr < usual.ppo.lr and stable.ppo.clip_ratio < usual.ppo.clip_ratio
    assert stable.entropy_anneal_episodes > 0 and stable.task == usual.task


def test_a_group_may_be_given_by_name():
    config = TrainingConfig.from_dict({"task": "digits"})
    assert config.task == preset("digits_seeds").task != TrainingConfig().task


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_env": 3}, "Unknown key 'n_env'. The nearest valid one is 'envs'"),
        ({"round": 3}, "nearest valid one is 'rounds'"),
        ({"resume": "run"}, "resume is no setting"),
        ({"lr": 0.1}, r"nearest valid one is '\w+\.lr'"),
        ({"ppo": {"gama": 1}}, "'ppo.gama'. The nearest valid one is 'ppo.gamma'"),
        ({"entropy_anneal_rounds": 1, "entropy_anneal_episodes": 1}, "Cannot specify both"),
        ({"max_epochs": 10, "chunk_length": 5}, "chunk_length .5. must equal max_epochs"),
        ({"n_envs": True}, "envs .n_envs. must be a whole number from 1 to 4,096"),
        ({"n_envs": 2.5}, "must be a whole number"),
        ({"n_envs": 10**400}, "must be a whole number"),
        ({"n_envs": 4000, "max_epochs": 4000}, "envs × episode_length"),
        ({"ppo": {"lr": float("nan")}}, "ppo.lr must be a number"),
        ({"ppo": 3}, "ppo must be a mapping"),
        ({"use_telemetry": "no"}, "true or false"),
        ({"slots": ["mid", "mid"]}, "each slot once"),
        ({"slots": []}, "one or more"),
        ({"task": "mnist"}, "task must be one of assorted, cifar10"),
        ({"task": {"host": {"kernels": [1]}}}, "equally long"),
        ({"policy": "scripted"}, "policy.recipe=FILE"),
        ({"policy": {"name": "never", "init_from": "run"}}, "needs policy=lstm"),
    ],
)
def test_bad_settings_are_refused_by_name(values, message):
    with pytest.raises(ConfigError, match=message):
        TrainingConfig.from_dict(values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it_reads_like_a_clean_file(tmp_path, encoding):
    path = tmp_path / "réglages 1.json"
    path.write_text('{\r\n"n_episodes": 50.0,\r\n"ppo": {"lr": 2e-4}\r\n}\r\n', encoding)
    config = TrainingConfig.from_json_path(path)
    assert (repr(config.n_episodes), config.ppo.lr) == ("50", 0.0002)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"seed": 1,\n}', "line 2: JSON allows no trailing comma"),
        ('{\n"seed": 1\n// why\n}', "line 3: JSON allows no comments"),
        ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("[" * 100_000, "nested too deeply"),
        (" " * 2_000_000, "over 1 MB"),
        ("[]", "must be a mapping"),
        ("", "line 1"),
    ],
    ids=range(7),
)
def test_bad_json_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        TrainingConfig.from_json_path(tmp_path / "config.json")


def test_a_target_whose_module_fails_to_import_is_refused_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package" / "nets.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    config = TrainingConfig(trainer={"_target_": "own_package.nets.Trainer"})
    with pytest.raises(ConfigError, match="No module named 'absent_dependency'"):
        config.trainer.builder()
