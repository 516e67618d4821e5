"""What works for images works for text, through the same code."""

import math

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esper
from esper.kasmina.seeds.dense_blueprints import TRANSFORMER_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from esper.simic.scenario import load_scenario
from tests.support import (
    events_of,
    germinate,
    needs_data,
    new_episode,
    play,
    scores_of,
    text_task,
    tiny_config,
    untimed,
)


@pytest.fixture
def on_text(train, corpus):
    return lambda **changes: train(task=text_task(corpus), **changes)


@pytest.fixture(scope="module")
def scenario(corpus):
    """A grown host gets all of its twin's batches, so an unseen seed leaves the two alike."""
    return load_scenario(tiny_config(task=text_task(corpus), budget="batches"))


def test_quality_is_a_hundred_times_the_negative_loss_of_a_token(scenario):
    (episode,) = play(scenario, {})
    ((inputs, targets),) = scenario.task.scoring("step")
    with torch.no_grad():
        logits = new_episode(scenario).model.host(inputs)
    loss = F.cross_entropy(logits.transpose(1, 2), targets).item()
    assert episode.trace.states[0].signals.metrics.val_quality == pytest.approx(-100 * loss)
    assert episode.trace.validation.loss < loss


@pytest.mark.slow
@pytest.mark.parametrize("style", BlendStyle)
def test_seeds_are_unseen_until_they_blend_and_then_count(scenario, style):
    recipes = [{0: germinate("mid", name, style=style)} for name in TRANSFORMER_BLUEPRINTS]
    for episode in play(scenario, *recipes):
        own, twin = (scores_of(trace.states[1]) for trace in (episode.trace, episode.twin))
        assert own == twin and episode.trace.validation != episode.twin.validation


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"policy": {"name": "heuristic", "heuristic": {"plateau_threshold": 1000}}},
        {"policy": {"name": "random"}},
        {"policy": {"name": "search"}},
        {"ppo": {"race_episodes": 2}},
        {"rewards": {"family": "contribution"}},
        {"rewards": {"family": "loss", "mode": "sparse"}},
        {"hardware": {"amp": True}},
        {"hardware": {"amp": True, "amp_dtype": "float16"}},
    ],
    ids=str,
)
def test_policies_rewards_and_precisions(on_text, changes):
    result = on_text(n_episodes=1, **changes)
    grown = {line["blueprint"] for line in events_of(result.run_dir, "stage_change")}
    assert math.isfinite(result.gain) and grown and grown <= set(TRANSFORMER_BLUEPRINTS)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resumed_run_has_the_same_history(on_text, workers):
    half = on_text(n_episodes=1, max_epochs=3).run_dir
    resumed = esper.resume(half, rounds=2, hardware={"workers": workers}, quiet=True)
    assert untimed(resumed.history) == untimed(on_text(max_epochs=3).history)


def test_people_see_loss_perplexity_and_a_sample(tmp_path, corpus, capsys):
    config = tiny_config(task=text_task(corpus), max_epochs=3)
    run_dir = esper.train(config, run_dir=tmp_path).run_dir
    hardware = {"workers": 1}
    result = esper.evaluate(run_dir, episodes=2, recipe=run_dir / "recipe.yaml", hardware=hardware)
    assert result["measure"] == "perplexity" and result["policies"]["scratch"]["quality"] < 0
    page, printed = esper.report(run_dir).read_text("utf-8"), capsys.readouterr().out
    assert "54 documents" in printed and "accuracy" not in printed
    assert printed.count("perplexity") >= 5 and "perplexity" in page
    board = EventAccumulator(str(run_dir)).Reload()
    loss, perplexity = (board.Scalars(f"1_result/4_{n}")[-1].value for n in ("loss", "perplexity"))
    assert perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    (sample,) = board.Tensors("7_sample_episode/generated_text/text_summary")
    assert len(sample.tensor_proto.string_val[0]) > 40


@pytest.mark.slow
@needs_data
def test_a_host_learns_real_stories_and_seeds_help_it_on_the_same_batches():
    config = esper.TrainingConfig.for_tinystories()
    config.budget = "batches"
    scenario = load_scenario(config)
    (episode,) = play(
        scenario, dict(enumerate(germinate(slot, "mlp") for slot in scenario.setup.sites))
    )
    assert episode.twin.validation.loss < 0.6 * math.log(scenario.config.task.vocab_size)
    assert episode.gain > 0
