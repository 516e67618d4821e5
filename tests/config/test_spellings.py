import json
from dataclasses import asdict, replace

import pytest

from esper import ConfigError, TrainingConfig
from esper.config import overlay
from esper.config.spellings import ALIAS_OF

each_pair = pytest.mark.parametrize(("key", "field"), ALIAS_OF.items())


@each_pair
def test_either_spelling_sets_the_same(key, field, tmp_path):
    expected = TrainingConfig.from_dict({field: 7})
    assert expected.to_dict()[field] == asdict(expected)[key] == 7
    assert key not in expected.to_dict()
    for name in (key, field):
        (tmp_path / "config.json").write_text(json.dumps({name: 7}))
        assigned = TrainingConfig()
        setattr(assigned, name, 7)
        assert getattr(expected, name) == 7
        assert assigned == TrainingConfig(**{name: 7}) == expected
        assert TrainingConfig.from_json_path(tmp_path / "config.json") == expected
        assert TrainingConfig.from_dict(overlay({key: 3}, {name: 7})) == expected


@each_pair
def test_both_spellings_at_once_are_refused(key, field):
    for build in (TrainingConfig.from_dict, lambda values: TrainingConfig(**values)):
        with pytest.raises(ConfigError, match=f"both {key} and {field}"):
            build({key: 7, field: 7})


def test_positions_count_as_the_fields():
    assert TrainingConfig(3, 2, episode_length=5) == TrainingConfig(3, 2, 5)
    with pytest.raises(ConfigError, match="both rounds and n_episodes"):
        TrainingConfig(3, n_episodes=4)


def test_replace_takes_either_spelling():
    config = replace(TrainingConfig(seed=1), n_episodes=2, envs=3)
    assert config == TrainingConfig(rounds=2, envs=3, seed=1)
