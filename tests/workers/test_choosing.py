import io
import json

import pytest
import torch

import esper
from esper import ConfigError
from esper.kasmina.kernels import instruction_set
from esper.leyline.events import RanOn
from esper.simic.scenario import load_scenario
from esper.workers import choosing, pool
from esper.workers.choosing import choose, seconds_per_batch
from esper.workers.placement import Placement
from experiments.benchmarks import gpu_check
from tests.support import saved_weights, text_task, tiny_config, tiny_scenario


def ran_on(run_dir):
    return RanOn(**json.loads((run_dir / "result.json").read_text())["ran_on"])


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr("esper.tasks.fusing.why_unavailable", lambda: "there is no C++ compiler")


@pytest.fixture
def gpu(monkeypatch):
    """There is one, and a host's batch takes these seconds on it and on the CPU."""
    seconds = {"cpu": 0.002}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(choosing, "seconds_per_batch", lambda _, device, hosts: seconds[device])
    return seconds


def chosen(earlier=None, **hardware):
    config = tiny_config(hardware={"backend": "auto", "workers": 3} | hardware)
    return choose(tiny_scenario().setup, config.hardware, 8, earlier)


@pytest.mark.slow
def test_a_run_is_fused_by_default_records_it_and_keeps_its_kernels_when_resumed(train):
    fused, plain = train(), train(hardware={"kernels": "torch"})
    assert ran_on(fused.run_dir) == RanOn("cpu", instruction_set())
    assert ran_on(plain.run_dir) == RanOn("cpu", "torch")
    assert not torch.equal(saved_weights(fused.run_dir), saved_weights(plain.run_dir))
    esper.resume(plain.run_dir, rounds=3, hardware="cpu", quiet=True)
    assert ran_on(plain.run_dir).kernels == "torch"


def test_a_change_of_kernels_in_mid_run_is_announced(train, capsys):
    esper.resume(run_dir := train().run_dir, rounds=3, hardware={"kernels": "torch"})
    assert "continues on cpu with torch kernels, so rounding differs" in capsys.readouterr().out
    assert ran_on(run_dir).kernels == "torch"


def test_with_no_compiler_auto_says_so_in_one_line_and_fused_refuses(no_compiler, tmp_path, capsys):
    with pytest.raises(ConfigError, match=r"no C\+\+ compiler. Use hardware.kernels=torch"):
        esper.train(tiny_config(hardware={"kernels": "fused"}), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    esper.train(tiny_config(n_episodes=1), run_dir=tmp_path / "run")
    assert capsys.readouterr().out.count("no C++ compiler") == 1
    assert ran_on(tmp_path / "run").kernels == "torch"


def test_what_the_kernels_do_not_serve_needs_no_compiler(no_compiler, corpus):
    small = {"batch_size": 4}
    for changes in ({"task": small}, {"task": text_task(corpus)}, {"hardware": {"amp": True}}):
        choice = loaded(changes)
        assert (choice.ran_on.kernels, choice.reasons) == ("torch", ())
    assert "do not support" in loaded({"task": small, "hardware": {"kernels": "fused"}}).reasons[0]
    with pytest.raises(ConfigError, match=r"combined with hardware\.amp"):
        tiny_scenario(hardware={"kernels": "fused", "amp": True})


def test_a_host_of_the_users_own_runs_on_the_kernels():
    assert loaded({"task": {"host": {"_target_": "tests.support.UsersNet"}}}).fused


def loaded(changes):
    return load_scenario(tiny_config(**changes)).choice


@pytest.mark.parametrize(("on_gpu", "device"), [(0.001, "cpu"), (0.0005, "cuda")])
def test_auto_takes_the_faster_of_all_the_workers_and_the_gpu(gpu, on_gpu, device):
    gpu["cuda"] = on_gpu
    choice = chosen()
    assert choice.ran_on.device == device and choice.fused == (device == "cpu")
    assert (choice.hardware.backend == "cpu") == (device == "cpu")
    assert f"chose {device}: a batch of 9 hosts takes 6.0 ms on 3 CPU workers" in choice.reasons[0]


def test_auto_passes_over_a_gpu_that_fails(gpu, monkeypatch):
    def seconds(_setup, device, hosts):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.\nMore advice.")
        return 1.0

    monkeypatch.setattr(choosing, "seconds_per_batch", seconds)
    assert chosen().reasons == ("hardware=auto chose cpu, since cuda failed: CUDA out of memory.",)
    assert chosen().fused


def test_nothing_is_timed_when_the_run_or_its_user_has_chosen(gpu):
    gpu.clear()
    for earlier in (RanOn("cuda", "torch"), RanOn("cpu", "torch")):
        assert (chosen(earlier).ran_on, chosen(earlier).reasons) == (earlier, ())
    assert chosen(backend="cuda").ran_on == RanOn("cuda", "torch")
    assert chosen(kernels="fused").ran_on.device == "cpu"
    with pytest.raises(ConfigError, match="is for a CPU"):
        chosen(backend="cuda", kernels="fused")


@pytest.mark.usefixtures("varied_digits")
def test_timing_trains_real_batches_and_moves_no_random_stream():
    state = torch.get_rng_state()
    assert seconds_per_batch(tiny_scenario(vary_hosts=True).setup, "cpu", hosts=2) > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_lone_gpu_gets_a_process_that_is_watched_for_hangs(monkeypatch):
    started, scenario = [], tiny_scenario()
    monkeypatch.setattr(
        pool, "WorkerPool", lambda new, *_: started.append(new.args) or io.StringIO()
    )
    with pool.open_pool(scenario.setup, scenario.hardware, Placement(("cuda:0",), 1, 2), print):
        assert started[0][1] == scenario.hardware.hang_seconds


@pytest.mark.slow
def test_the_gpu_check_itself_runs_on_a_cpu(capsys):
    gpu_check.main("cpu", [1, 2])
    printed = capsys.readouterr().out
    assert "Twins are exact" in printed and "\n| 2 | " in printed
