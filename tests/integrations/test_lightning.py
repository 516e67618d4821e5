"""Growth under Lightning's own Trainer."""

import copy
import csv
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import esper
from esper import ConfigError
from esper.kasmina.seeds.ownership import numbered_seeds
from tests.api.own_loop import IMAGES, LABELS, stack, three_seeds
from tests.api.test_unusual_batches import Detector
from tests.kasmina.test_side_effects import Noisy
from tests.support import act, germinate, same_state, write_recipe

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning"),
]


@pytest.fixture(scope="module")
def pl():
    import lightning.pytorch
    import lightning.pytorch.callbacks

    return lightning.pytorch


@pytest.fixture(scope="module")
def growth(pl):
    from esper.integrations.lightning import GrowthCallback

    return partial(GrowthCallback, quiet=True)


@pytest.fixture(scope="module")
def Classifier(pl):
    class Classifier(pl.LightningModule):
        """It has no `forward`, and calls its two parts itself."""

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layers = stack()
            self.body, self.head = layers[:3], layers[3:]

        def loss(self, batch):
            return F.cross_entropy(self.head(self.body(batch[0])), batch[1])

        def training_step(self, batch, _index):
            return self.loss(batch)

        def validation_step(self, batch, _index):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    return Classifier


@pytest.fixture
def fit(pl, tmp_path):
    def fit(
        module, *callbacks, ckpt_path=None, shuffle=False, held_out=40, collate=None, **options
    ):
        silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
        options = {"max_epochs": 8, "enable_checkpointing": saves, "accelerator": "cpu"} | options
        trainer = pl.Trainer(
            callbacks=list(callbacks), default_root_dir=tmp_path, **silent | options
        )
        data = TensorDataset(IMAGES, LABELS)
        training = DataLoader(data, 16, shuffle, collate_fn=collate)
        validation = DataLoader(data, held_out, collate_fn=collate) if held_out else None
        trainer.fit(module, training, validation, ckpt_path=ckpt_path)
        return trainer

    return fit


@pytest.fixture
def one_seed(tmp_path):
    return write_recipe(tmp_path / "one.yaml", germinate("late"))


def test_a_callback_that_grows_nothing_changes_nothing(Classifier, growth, fit):
    fit(plain := Classifier(), shuffle=True, max_epochs=2)
    fit(watched := Classifier(), growth("never"), shuffle=True, max_epochs=2)
    assert same_state(plain, watched) and "log" not in vars(watched)


@pytest.mark.parametrize("sanity_batches", [0, 2])
@pytest.mark.parametrize("has_forward", [False, True])
def test_a_callback_that_grows_nothing_calls_no_hook(
    pl, Classifier, growth, fit, sanity_batches, has_forward
):
    from lightning.pytorch.core import hooks

    class Wraps(Classifier):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(self._modules.pop("body"), self._modules.pop("head"))

        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1]) + random.random()

    class Forwards(Classifier):
        def forward(self, x):
            return self.head(self.body(x))

    def run(*callbacks):
        random.seed(0)
        record, kind = [], Forwards if has_forward else Wraps
        listed = {
            *vars(hooks.ModelHooks),
            *vars(hooks.DataHooks),
            "training_step",
            "validation_step",
        }

        def recording(name):
            def hook(self, *args, **kwargs):
                logged = {key: float(each) for key, each in self.trainer.callback_metrics.items()}
                record.append((name, self.trainer.state.stage, self.training, logged))
                return getattr(kind, name)(self, *args, **kwargs)

            return hook

        unused = ("_", "configure", "test_", "predict_", "train_dataloader", "val_dataloader")
        overrides = {name: recording(name) for name in listed if not name.startswith(unused)}
        for name in "training_step", "validation_step":  # Lightning reads their signatures
            overrides[name] = lambda self, batch, index, hook=overrides[name]: hook(
                self, batch, index
            )
        module = type("Records", (kind,), overrides)()
        fit(module, *callbacks, shuffle=True, max_epochs=2, num_sanity_val_steps=sanity_batches)
        return record, module

    (expected, plain), (record, watched) = run(), run(callback := growth("never"))
    assert record == expected and same_state(plain, watched)
    assert {"on_validation_start", "transfer_batch_to_device"} < {name for name, *_ in record}
    first, second = callback.result().history
    assert second.twin_flops == pytest.approx(2 * first.twin_flops)


def test_a_module_that_validates_other_weights_keeps_its_own_and_its_totals(
    Classifier, growth, fit, one_seed
):
    class Meter:
        count = 0

    class Swaps(Classifier):
        def __init__(self):
            super().__init__()
            self.own, self.meter, self.seen = list(self.parameters()), Meter(), torch.zeros(())

        def on_validation_start(self):
            self.kept = [each.clone() for each in self.own]
            for each in self.own:
                each.mul_(0.5)

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.meter.count += len(batch.pop())
            self.seen += len(batch.pop())

        def on_validation_end(self):
            self.trainer.callback_metrics["val_loss"].item()
            for each, kept in zip(self.own, self.kept, strict=True):
                each.copy_(kept)

    fit(swapping := Swaps(), callback := growth(one_seed), max_epochs=4)
    fit(plain := Classifier(), growth(one_seed), max_epochs=4)
    assert callback.result().history[-1].seeds["late"]["alpha"] > 0 and same_state(swapping, plain)
    assert swapping.meter.count == swapping.seen == 5 * len(LABELS)


@pytest.fixture
def contributions():
    """Return a policy that grows one seed, and the list of the loss contributions that it sees."""
    seen = []

    class Watches:
        def decide(self, signals, reports, masks):
            seen.append(reports["late"].metrics.loss_contribution)
            return germinate("late") if not signals.metrics.step else act("WAIT")

    return Watches(), seen


@pytest.mark.parametrize(
    "habit", ["gradients", "own batch class", "loss at the end", "metric at the end"]
)
def test_seeds_are_ablated_whatever_the_modules_validation_needs(
    Classifier, growth, fit, contributions, habit, tmp_path
):
    class Gradients(Classifier):
        def on_validation_model_eval(self):
            super().on_validation_model_eval()
            torch.set_grad_enabled(True)

        def validation_step(self, batch, _index):
            loss = self.loss((images := batch[0].clone().requires_grad_(), batch[1]))
            torch.autograd.grad(loss, images)
            self.log("val_loss", loss.detach())

    class Pair:
        def __init__(self, rows):
            self.images, self.labels = default_collate(rows)

    class TakesPairs(Classifier):
        def loss(self, batch):
            return super().loss((batch.images, batch.labels))

        def validation_step(self, batch, _index):
            self.log("val_loss", self.loss(batch), batch_size=len(batch.labels))

    class Collects(Classifier):
        def on_validation_start(self):
            self.losses = []

        def on_validation_epoch_start(self):
            self.losses.clear()

        def validation_step(self, batch, _index):
            self.losses.append(self.loss(batch))

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.losses).mean())

    class Averages(Classifier):
        def __init__(self):
            super().__init__()
            self.mean_loss = pytest.importorskip("torchmetrics").MeanMetric()

        def validation_step(self, batch, _index):
            self.mean_loss.update(self.loss(batch))

        def on_validation_epoch_end(self):
            self.log("val_loss", self.mean_loss.compute())
            self.mean_loss.reset()

    (policy, seen), options = contributions, {"max_epochs": 5, "held_out": 64}
    fit(Classifier(), growth(policy), **options)
    expected, seen[:] = list(seen), []
    kinds = {"gradients": Gradients, "own batch class": TakesPairs, "loss at the end": Collects}
    kind = kinds.get(habit, Averages)
    options["collate"] = Pair if kind is TakesPairs else None
    fit(kind(), growth(policy), **options).save_checkpoint(path := tmp_path / "a.ckpt")
    assert expected[-1] and seen == pytest.approx(expected)
    fit(kind(), resumed := growth(policy), ckpt_path=path, **options | {"max_epochs": 6})
    assert len(resumed.result().history) == 6


@pytest.mark.parametrize("shows_loss", [True, False])
def test_no_hook_runs_again_for_an_ablation_or_a_resume(
    pl, Classifier, growth, fit, contributions, tmp_path, shows_loss
):
    calls, (policy, seen) = [], contributions

    class Schedules(Classifier):
        def on_validation_epoch_start(self):
            calls.append("start")
            self.found = []

        def validation_step(self, batch, _index):
            self.found.append((logits := self.head(self.body(batch[0])), labels := batch.pop()))
            return F.cross_entropy(logits, labels) if shows_loss else None

        def on_validation_epoch_end(self):
            calls.append("end")
            self.log("val_loss", F.cross_entropy(*map(torch.cat, zip(*self.found, strict=True))))
            self.found = None
            if not self.trainer.sanity_checking:
                self.schedule.step()

        def configure_optimizers(self):
            (optimizer,), (self.schedule,) = super().configure_optimizers()
            return optimizer

    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=8)
    with nullcontext() if shows_loss else pytest.warns(match="Return the batch's loss"):
        fit(module := Schedules(), growth(policy), saver, max_epochs=5)
    assert module.schedule.last_epoch == 5 and calls == ["start", "end"] * 6
    assert numbered_seeds(module) and bool(seen[-1]) == shows_loss
    calls.clear()
    fit(resumed := Schedules(), growth(policy), ckpt_path=tmp_path / "step=8.ckpt", max_epochs=5)
    assert calls == ["start", "end"] * 3 and numbered_seeds(resumed)


def test_a_step_that_cannot_begin_without_a_hook_is_refused_with_the_way_out(
    Classifier, growth, fit
):
    class Scales(Classifier):
        def on_validation_start(self):
            self.factor = 2

        def validation_step(self, batch, index):
            super().validation_step((self.factor * batch[0], batch[1]), index)

    with pytest.raises(ConfigError, match=r"self\.factor.*in __init__"):
        fit(Scales(), growth("never"), num_sanity_val_steps=0)


@pytest.mark.parametrize("sanity_batches", [0, 2])
@pytest.mark.parametrize("has_forward", [False, True])
def test_the_passes_that_analyse_a_module_leave_no_trace_in_it(
    Classifier, growth, fit, sanity_batches, has_forward
):
    def run(*callbacks):
        shared = random.Random(0)

        def collate(rows):
            images, labels = default_collate(rows)
            return images + shared.random(), labels

        module = Classifier()
        module.body.append(noisy := Noisy())
        if has_forward:
            module.forward = lambda x: module.head(module.body(x))
        fit(module, *callbacks, collate=collate, max_epochs=2, num_sanity_val_steps=sanity_batches)
        return module, noisy.calls

    (plain, expected), (watched, calls) = run(), run(growth("never"))
    assert calls == expected and same_state(plain, watched)


@pytest.mark.parametrize("sanity_batches", [0, 2])
@pytest.mark.parametrize("habit", ["bare", "returns its loss", "hides its loss"])
def test_manual_optimization_grows_without_manual_backward(
    Classifier, growth, fit, one_seed, habit, sanity_batches
):
    class Manual(Classifier):
        def __init__(self, habit):
            super().__init__()
            self.automatic_optimization, self.habit = False, habit

        def training_step(self, batch, _index):
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            if self.habit in ("usual", "bare"):
                loss.backward() if self.habit == "bare" else self.manual_backward(loss)
            else:
                weights = list(self.parameters())
                gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient
            self.optimizers().step()
            return loss if self.habit == "returns its loss" else None

    backward, options = (
        torch.autograd.backward,
        {"max_epochs": 4, "num_sanity_val_steps": sanity_batches},
    )
    if habit == "hides its loss":
        with pytest.warns(match="Nothing can grow"):
            fit(Manual(habit), growth(one_seed), **options)
        return
    fit(usual := Manual("usual"), first := growth(one_seed), **options)
    fit(module := Manual(habit), second := growth(one_seed), **options)
    assert second.result().history == first.result().history and same_state(usual, module)
    assert numbered_seeds(module) and torch.autograd.backward is backward


@pytest.mark.parametrize("on_epoch", [True, False])
def test_the_policy_reads_the_first_of_several_loaders(pl, Classifier, growth, on_epoch):
    class Several(Classifier):
        def validation_step(self, batch, _index, dataloader_idx):
            loss = self.loss(batch) + 100 * dataloader_idx
            self.log("val_loss", loss, on_step=True, on_epoch=on_epoch)

    class Watches:
        def decide(self, signals, reports, masks):
            seen.append(signals.metrics.val_loss)
            return act("WAIT")

    seen, data = [], DataLoader(TensorDataset(IMAGES, LABELS), len(LABELS))
    first = Several().eval().loss((IMAGES, LABELS)).item()
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=2, callbacks=[growth(Watches())], **options)
    trainer.fit(Several(), data, [data, data])
    assert seen[0] == pytest.approx(first) and 0 < seen[1] < 100


def test_ablations_score_a_small_share_of_what_training_costs(Classifier, growth, fit, one_seed):
    scored = []

    class Counts(Classifier):
        def forward(self, x):
            return self.head(self.body(x))

        def validation_step(self, batch, index):
            scored.append(len(batch[1]))
            super().validation_step(batch, index)

    fit(Counts(), growth(one_seed), max_epochs=9, held_out=2, num_sanity_val_steps=0)
    extra = sum(scored) - 9 * len(LABELS)
    assert 0 < extra <= 0.1 * 3 * 9 * len(LABELS)  # training costs three forward passes


def test_growth_is_printed_and_logged_and_so_is_the_reason_for_none(
    pl, Classifier, growth, fit, one_seed, tmp_path, capsys
):
    logger = pl.loggers.CSVLogger(tmp_path, version=0)
    fit(module := Classifier(), growth(one_seed, quiet=False), max_epochs=4, logger=logger)
    params, said = sum(each.numel() for each in module.parameters()), capsys.readouterr().out
    assert "step 1 of 4: GERMINATE" in said and f"has {params:,} parameters" in said
    assert "The seeds are" in said and "this run has" not in said
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        logged = [float(row["esper/params"]) for row in csv.DictReader(file) if row["esper/params"]]
    assert logged[-1] == params

    fit(Classifier(), growth("never", quiet=False), max_epochs=3)
    said = capsys.readouterr().out
    assert "val_check_interval" in said and "grew nothing. The policy's reason: never" in said


def test_every_checkpoint_loads_with_its_score_and_goes_on_as_the_run_did(
    pl, Classifier, growth, fit, tmp_path
):
    def saver():
        return pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", "val_loss", save_top_k=-1)

    recipe, options = three_seeds(tmp_path), {"gradient_clip_val": 1, "accumulate_grad_batches": 2}
    trainer = fit(calm := Classifier(), first := growth(recipe), saved := saver(), **options)
    history, data = first.result().history, DataLoader(TensorDataset(IMAGES, LABELS), 64)
    assert len(history) == 8 and len(numbered_seeds(calm)) == 3
    for path, score in saved.best_k_models.items():
        checkpoint, blank = torch.load(path, weights_only=True), Classifier().eval()
        esper.load_state_dict(blank, checkpoint["state_dict"])
        assert blank.loss((IMAGES, LABELS)).item() == pytest.approx(score.item(), 1e-5)
        assert history[checkpoint["epoch"]].val_loss == pytest.approx(score.item(), 1e-5)

    middle = tmp_path / "epoch=3.ckpt"
    fit(resumed := Classifier(), second := growth(recipe), saver(), ckpt_path=middle, **options)
    assert second.result().history == history and same_state(calm, resumed)
    (scores,) = trainer.validate(Classifier(), data, ckpt_path=middle, verbose=False)
    assert scores["val_loss"] == pytest.approx(history[3].val_loss, 1e-5)


def test_a_finished_run_goes_on_growing_when_it_is_given_more_epochs(
    Classifier, growth, fit, tmp_path
):
    fit(Classifier(), first := growth("random"), max_epochs=3).save_checkpoint(tmp_path / "a.ckpt")
    fit(Classifier(), second := growth("random"), ckpt_path=tmp_path / "a.ckpt", max_epochs=5)
    assert len(history := second.result().history) == 5 and history[:3] == first.result().history


def test_a_run_that_began_without_growth_grows_for_what_is_left(Classifier, growth, fit, tmp_path):
    fit(Classifier(), max_epochs=2).save_checkpoint(path := tmp_path / "a.ckpt")
    for epochs in (4, 5):
        trainer = fit(Classifier(), callback := growth("never"), ckpt_path=path, max_epochs=epochs)
        trainer.save_checkpoint(path)
        length = callback.state_dict()["record"]["episode_length"]
        assert length == len(callback.result().history) == epochs - 2


def test_a_body_is_unfrozen_and_the_run_goes_on_from_just_before_a_validation(
    pl, Classifier, growth, fit, one_seed, tmp_path
):
    class Unfreezes(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            """Only out of the optimizer, since Lightning would freeze it again on resuming."""

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.body, optimizer)

    class FineTunes(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.02, momentum=0.9)

    def run(**options):
        saver = pl.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=8
        )
        fit(module := FineTunes(), Unfreezes(), grows := growth(one_seed), saver, **options)
        return module, grows.result().history

    calm, history = run(max_epochs=4)
    resumed, its_history = run(max_epochs=4, ckpt_path=tmp_path / "step=8.ckpt")
    assert its_history == history and same_state(calm, resumed)


def test_load_from_checkpoint_takes_the_seeds_with_or_without_a_hook(
    Classifier, growth, fit, one_seed, tmp_path
):
    class Opens(Classifier):
        def on_load_checkpoint(self, checkpoint):
            esper.load_state_dict(self, checkpoint["state_dict"])

    fit(module := Opens(), growth(one_seed), max_epochs=3).save_checkpoint(tmp_path / "a.ckpt")
    for kind in Opens, Classifier:
        assert same_state(kind.load_from_checkpoint(tmp_path / "a.ckpt"), module)
    fit(module := Opens(), growth(one_seed), ckpt_path=tmp_path / "a.ckpt", max_epochs=4)
    assert len(numbered_seeds(module)) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2, "val_check_interval": 0.5},
        {"max_epochs": 5, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
        {"max_steps": 6, "accumulate_grad_batches": 2},
        {"max_steps": 10, "val_check_interval": 3, "check_val_every_n_epoch": None},
    ],
)
def test_the_episode_is_as_long_as_the_run(pl, Classifier, growth, fit, options):
    passes = []
    counter = pl.callbacks.LambdaCallback(
        on_validation_end=lambda trainer, _: passes.append(not trainer.sanity_checking)
    )
    fit(Classifier(), callback := growth("never"), counter, **options)
    assert callback.state_dict()["record"]["episode_length"] == sum(passes)
    assert len(callback.result().history) == sum(passes)


def test_the_trainers_clipping_and_scaler_reach_the_seeds(pl, Classifier, growth, fit, one_seed):
    def grown(rate, **options):
        callback = growth(one_seed, seed_optimizer=partial(torch.optim.SGD, lr=rate))
        fit(module := Classifier(), callback, max_epochs=2, gradient_clip_val=0.01, **options)
        weights = nn.utils.parameters_to_vector(numbered_seeds(module)[0][1].parameters())
        return weights, callback.result().history[-1].train_loss

    (start, _), (plain, loss) = grown(0), grown(1)
    assert 0 < (plain - start).norm() <= 8 * 0.01
    half = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2**10))
    scaled, scaled_loss = grown(1, plugins=half)
    assert (scaled - plain).norm() < 0.2 * (plain - start).norm()
    assert scaled_loss == pytest.approx(loss, 0.01)


def test_metrics_and_collected_outputs_count_each_example_once(Classifier, growth, fit, one_seed):
    from torchmetrics import MeanMetric, SumMetric

    class Collects(Classifier):
        def __init__(self):
            super().__init__()
            self.mean, self.count, self.sizes = MeanMetric(), SumMetric(), []
            self.body.eval()  # as a pretrained one comes

        def forward(self, x):
            return self.head(self.body(x))

        def validation_step(self, batch):
            self.mean(self.loss(batch), len(batch[1])), self.count(len(batch[1]))
            self.sizes.append(len(batch[1]))
            self.log_dict({"cross_entropy": self.mean, "count": self.count})

        def on_validation_epoch_end(self):
            self.log("collected", float(sum(self.sizes)))
            self.sizes.clear()

    with pytest.raises(ConfigError, match=r"logs collected, .*monitor="):
        fit(Collects(), growth(one_seed))
    with pytest.raises(ConfigError, match="a score that should rise"):
        fit(Collects(), growth(one_seed, monitor="val/acc"))
    callback = growth(one_seed, monitor="cross_entropy")
    scores = fit(Collects(), callback, max_epochs=3).callback_metrics
    result = callback.result()
    assert scores["count"] == scores["collected"] == len(LABELS)
    loss = F.cross_entropy(result.model(IMAGES), LABELS).item()
    assert [scores["cross_entropy"], result.history[-1].val_loss] == pytest.approx([loss] * 2)
    assert result.model.grafts[0].body[1].num_batches_tracked == 12


def test_lightnings_weight_averaging_takes_the_seeds_along(pl, Classifier, growth, fit, tmp_path):
    def run(**options):
        callbacks = growth(three_seeds(tmp_path)), pl.callbacks.EMAWeightAveraging(decay=0.5)
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = fit(module := Classifier(), *callbacks, saver, **options)
        return module, trainer.callback_metrics["val_loss"].item()

    module, score = run()
    assert len(numbered_seeds(module)) == 3
    assert copy.deepcopy(module).eval().loss((IMAGES, LABELS)).item() == pytest.approx(score, 1e-5)
    assert same_state(module, run(ckpt_path=tmp_path / "epoch=4.ckpt")[0])


def test_a_trainer_under_lightnings_older_name_grows_its_module(growth, one_seed):
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = stack()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = pytorch_lightning.Trainer(max_epochs=3, callbacks=[growth(one_seed)], **options)
    data = DataLoader(TensorDataset(IMAGES, LABELS), 32)
    trainer.fit(module := Older(), data, data)
    assert len(numbered_seeds(module)) == 1


def test_a_detector_that_takes_and_gives_lists_grows(pl, growth, tmp_path):
    class Detecting(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.detector = Detector()

        def training_step(self, batch):
            return self.detector(*batch)["boxes"]

        def validation_step(self, batch):
            images, targets = batch
            pairs = zip(self.detector(list(images)), targets, strict=True)
            errors = [(found["boxes"] - true["boxes"]).square().mean() for found, true in pairs]
            self.log("val_loss", torch.stack(errors).mean(), batch_size=len(images))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    rows = [(torch.rand(3, 6, 5 + n), {"boxes": torch.rand(1, 4)}) for n in range(8)]
    loader = torch.utils.data.DataLoader(rows, 4, collate_fn=lambda x: tuple(zip(*x, strict=True)))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for sanity in (0, 2):
        callback = growth(write_recipe(tmp_path / "r.yaml", germinate("late")))
        trainer = pl.Trainer(
            max_epochs=6, callbacks=callback, num_sanity_val_steps=sanity, **options
        )
        trainer.fit(Detecting(), loader, loader)
        assert [seed.site.submodule for seed in callback.result().model.grafts] == ["detector.body"]


def test_what_cannot_work_is_refused_with_its_cause(pl, Classifier, growth, fit):
    with pytest.raises(ConfigError, match="no option slot;"):
        growth(slot="body")
    with pytest.raises(ConfigError, match="this run has none"):
        fit(Classifier(), growth("never"), held_out=0)
    with pytest.raises(ConfigError, match="episode_length"):
        fit(Classifier(), growth("never"), max_epochs=-1)
    trainer = pl.Trainer(strategy="ddp_spawn", accelerator="cpu", devices=2, logger=False)
    with pytest.raises(ConfigError, match='strategy="ddp"'):
        growth().setup(trainer, Classifier(), "fit")
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()
    with pytest.raises(ConfigError, match="under FSDP"):
        growth().setup(trainer, Classifier(), "fit")
