"""Growth under Hugging Face's own Trainer."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import esper
from esper import ConfigError
from esper.kasmina.seeds.ownership import numbered_seeds
from tests.support import act, germinate, same_state, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:'pin_memory'")]

TOKENS = torch.randint(12, (32, 6), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.index_fill(1, torch.tensor(0), -100)  # or the trainer counts it, unlike the model
ROWS = [{"input_ids": row, "labels": labels} for row, labels in zip(TOKENS, LABELS, strict=True)]


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def growth(hf):
    from esper.integrations.transformers import GrowthCallback

    return partial(GrowthCallback, quiet=True)


@pytest.fixture
def gpt(hf):
    def build():
        torch.manual_seed(0)
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = hf.GPT2Config(vocab_size=12, n_positions=8, n_embd=8, n_layer=2, n_head=2, **ends)
        return hf.GPT2LMHeadModel(config)

    return build


@pytest.fixture
def train(hf, tmp_path):
    def train(model, *callbacks, resume=None, kind=hf.Trainer, rows=ROWS, held_out=8, **options):
        usual = {"num_train_epochs": 6, "eval_strategy": "epoch", "save_strategy": "no"}
        usual |= {"output_dir": tmp_path, "learning_rate": 0.01, "per_device_train_batch_size": 8}
        silent = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = hf.TrainingArguments(**usual | silent | options)
        data = {"train_dataset": rows, "eval_dataset": rows[:held_out] or None}
        trainer = kind(model, arguments, callbacks=list(callbacks), **data)
        trainer.train(resume)
        return trainer

    return train


@pytest.fixture
def recipe(tmp_path):
    first, second = germinate("late", "mlp", tempo=5), germinate("mid", "lora")
    prune = act("PRUNE", "late", alpha_speed=0)
    return write_recipe(tmp_path / "recipe.yaml", first, act("WAIT"), second, act("WAIT"), prune)


def scores(trainer):
    return [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]


def untimed(log):
    timed = ("_runtime", "_second")
    return [{key: line[key] for key in line if not key.endswith(timed)} for line in log]


def test_a_callback_that_grows_nothing_changes_nothing(gpt, growth, train):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "logging_strategy": "epoch"}
    expected = train(plain := gpt(), **options).state.log_history
    log = train(watched := gpt(), callback := growth("never"), **options).state.log_history
    assert same_state(plain, watched) and untimed(log) == untimed(expected)
    losses = [record.train_loss for record in callback.result().history]
    assert losses == pytest.approx([line["loss"] for line in log if "loss" in line], 1e-4)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_collators_own_generator_is_left_alone(hf, growth, train, tmp_path, is_wrapped):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = hf.BertTokenizer.from_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

    def run(*callbacks):
        torch.manual_seed(0)
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=12, intermediate_size=8, **sizes))
        masks = hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
        kind = partial(hf.Trainer, data_collator=(lambda x: masks(x)) if is_wrapped else masks)
        rows = [{"input_ids": row} for row in TOKENS]
        train(model, *callbacks, kind=kind, rows=rows, num_train_epochs=2)
        return model

    assert same_state(run(), run(growth("never")))


def test_methods_that_the_user_replaced_on_the_trainer_are_kept(hf, gpt, growth, train):
    calls, own = [], {}

    def counting(method, *args, **kwargs):
        calls.append(method.__name__)
        return method(*args, **kwargs)

    def patched(*args, **kwargs):
        trainer = hf.Trainer(*args, **kwargs)
        for name in "training_step", "_save_checkpoint":
            own[name] = vars(trainer)[name] = partial(counting, getattr(trainer, name))
        return trainer

    trainer = train(gpt(), growth("never"), kind=patched, num_train_epochs=1, save_strategy="epoch")
    assert calls == ["training_step"] * 4 + ["_save_checkpoint"]
    assert all(vars(trainer)[name] is method for name, method in own.items())


def test_growth_is_logged_beside_every_line_of_the_trainers_own(gpt, growth, train, recipe):
    options = {"eval_strategy": "no", "max_steps": 6, "logging_steps": 1}
    log = train(gpt(), growth(recipe), **options).state.log_history
    assert [line["step"] for line in log if "loss" in line] == [1, 2, 3, 4, 5, 6]
    assert max(line.get("esper/seeds", 0) for line in log) == 2


def test_every_checkpoint_opens_whole_and_goes_on_as_the_run_did(
    hf, gpt, growth, train, recipe, tmp_path
):
    options = {"save_strategy": "epoch", "gradient_accumulation_steps": 2}
    trainer = train(calm := gpt(), first := growth(recipe), **options)
    history = first.result().history
    assert [record.val_loss for record in history] == pytest.approx(scores(trainer))
    for record in history:
        opened = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path / f"checkpoint-{2 * record.step + 2}"
        )
        assert len(numbered_seeds(opened)) >= len(record.seeds) > 0
        assert opened(TOKENS[:8], labels=TOKENS[:8]).loss.item() == pytest.approx(record.val_loss)

    middle, elsewhere = str(tmp_path / "checkpoint-8"), {"output_dir": tmp_path / "elsewhere"}
    train(resumed := gpt(), second := growth(recipe), resume=middle, **options | elsewhere)
    assert second.result().history == history and same_state(calm, resumed)
    (tmp_path / "checkpoint-8/esper_controller.pt").unlink()
    with pytest.raises(ConfigError, match="cannot go on"):
        train(gpt(), growth(recipe), resume=middle, **options)


@pytest.mark.parametrize("event", ["on_step_end", "on_optimizer_step", "on_step_begin"])
def test_a_run_goes_on_from_the_checkpoint_that_a_sigterm_asks_for(
    hf, gpt, growth, train, recipe, tmp_path, event
):
    def signalled(*args, **kwargs):
        def request(_self, _args, state, *_, **__):
            (jit,) = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
            jit.jit_manager.is_checkpoint_requested = state.global_step == 9

        trainer = hf.Trainer(*args, **kwargs)
        trainer.add_callback(type("Signals", (hf.TrainerCallback,), {event: request})())
        return trainer

    train(gpt(), growth(recipe), kind=signalled, enable_jit_checkpoint=True)
    folder = max(tmp_path.glob("checkpoint-*"))
    train(resumed := gpt(), callback := growth(recipe), resume=str(folder))
    assert len(callback.result().history) == 6 and numbered_seeds(resumed)


def test_the_best_model_comes_back_with_the_seeds_that_it_had(hf, gpt, growth, train, recipe):
    merits = iter([0, 1, 0, 0, 0, 0, 0])
    kind = partial(hf.Trainer, compute_metrics=lambda _: {"merit": next(merits)})
    options = {"load_best_model_at_end": True, "metric_for_best_model": "merit", "kind": kind}
    trainer = train(model := gpt(), callback := growth(recipe), save_strategy="epoch", **options)
    assert [seed.blueprint for _, seed in numbered_seeds(model)] == ["mlp"]
    assert trainer.evaluate()["eval_loss"] == scores(trainer)[1]
    assert same_state(callback.result().model.host, model)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"eval_strategy": "steps", "eval_steps": 5}, 3), ({"eval_strategy": "no", "bf16": True}, 12)],
)
def test_the_episode_is_as_long_as_the_run_and_uses_the_trainers_own_loss(
    hf, gpt, growth, train, options, steps
):
    class Doubles(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

    trainer = train(gpt(), callback := growth("random"), kind=Doubles, max_steps=12, **options)
    history = callback.result().history
    assert len(history) == steps
    assert history[-1].val_loss == pytest.approx(trainer.evaluate()["eval_loss"], 1e-3)


@pytest.mark.parametrize("evaluations", [0, 10])
def test_the_extra_passes_score_a_small_share_of_what_training_costs(
    hf, gpt, growth, train, tmp_path, evaluations
):
    scored = []

    class Counts(hf.Trainer):
        collected = 0

        def compute_loss(self, model, inputs, *args, **kwargs):
            if not model.training:
                scored.extend(inputs["input_ids"].tolist())
                self.collected += len(inputs["input_ids"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    recipe = write_recipe(tmp_path / "r.yaml", germinate("late", "mlp"))
    options = {"eval_strategy": "steps" if evaluations else "no", "eval_steps": 20, "kind": Counts}
    trainer = train(gpt(), callback := growth(recipe), held_out=32, max_steps=200, **options)
    assert trainer.collected == 32 * evaluations and callback.result().history[-1].seeds
    assert 0 < len(scored) - 32 * evaluations <= 0.1 * 3 * 200 * 8  # training costs three passes
    assert scored[:8] != TOKENS[:8].tolist()  # or sorted data would give one class


def test_a_short_run_scores_each_step_until_nothing_is_left_to_decide(gpt, growth, train, tmp_path):
    actions = germinate("late", "mlp", tempo=3), *[act("WAIT")] * 3, act("FOSSILIZE", "late")
    callback = growth(write_recipe(tmp_path / "r.yaml", *actions), slots=["transformer.h.1"])
    train(gpt(), callback, eval_strategy="no", max_steps=10)
    losses = [record.val_loss for record in callback.result().history]
    assert len(set(losses[:4])) == 4 and set(losses[3:-1]) == {losses[3]} != {losses[-1]}


def test_a_stream_that_is_evaluated_each_epoch_grows_in_even_steps(hf, gpt, growth, train):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    def streaming(model, arguments, callbacks, **_):
        data = {"train_dataset": Stream(), "eval_dataset": Stream()}
        return hf.Trainer(model, arguments, callbacks=callbacks, **data)

    trainer = train(gpt(), callback := growth("never"), kind=streaming, max_steps=12)
    assert len(callback.result().history) == 12 and len(scores(trainer)) == 3


def test_shards_under_older_names_open_whole_and_without_the_head(hf, growth, train, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.ViTConfig(image_size=8, patch_size=4, intermediate_size=8, **sizes)
    images, model = torch.randn(8, 3, 8, 8), hf.ViTForImageClassification(config)
    rows = [{"pixel_values": image, "labels": n % 2} for n, image in enumerate(images)]
    seeds = germinate("late", "attention"), germinate("mid", "mlp")
    train(model, growth(write_recipe(tmp_path / "r.yaml", *seeds)), rows=rows, num_train_epochs=4)
    model.eval().save_pretrained(tmp_path / "grown", max_shard_size="2KB")
    opened = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "grown")
    assert len(numbered_seeds(opened)) == 2 and same_state(opened, model)
    body = hf.AutoModel.from_pretrained(tmp_path / "grown")
    assert torch.equal(body(images).last_hidden_state, model.vit(images).last_hidden_state)


def test_an_export_takes_no_labels_of_any_name_and_gives_all_its_logits(
    hf, growth, train, tmp_path
):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.BertForQuestionAnswering(hf.BertConfig(vocab_size=12, intermediate_size=8, **sizes))
    rows = [{"input_ids": row, "start_positions": 1, "end_positions": 2} for row in TOKENS[:8]]
    recipe = write_recipe(tmp_path / "r.yaml", germinate("late", "attention"))
    train(model, callback := growth(recipe), rows=rows, num_train_epochs=3)
    program = torch.export.load(callback.result().export(tmp_path / "grown.pt2")).module()
    torch.testing.assert_close(program(input_ids=TOKENS), model.eval()(TOKENS).to_tuple())


def test_a_trainer_without_held_out_data_is_refused(gpt, growth, train):
    with pytest.raises(ConfigError, match="eval_dataset"):
        train(gpt(), growth("never"), held_out=0, eval_strategy="no")


WITHOUT_ESPER = """
import sys, transformers

for kind in (transformers.AutoModelForCausalLM, transformers.GPT2Model):
    kind.from_pretrained(sys.argv[1] + "/ungrown")
    try:
        kind.from_pretrained(sys.argv[1] + "/grown")
    except ValueError as error:
        print(error)
"""


def test_without_esper_a_grown_model_says_what_to_install(hf, gpt, growth, train, recipe, tmp_path):
    train(model := gpt(), growth(recipe))
    model.save_pretrained(tmp_path / "grown")
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "grown")
    assert torch.equal(opened(TOKENS).logits, model.eval()(TOKENS).logits)
    esper.load_state_dict(opened, gpt().state_dict())
    opened.save_pretrained(tmp_path / "ungrown")
    command = [sys.executable, "-c", WITHOUT_ESPER, tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.count("Install esper-morph, and then run `import esper.integrations") == 2


def test_hidden_states_include_the_seeds_though_they_were_asked_for_before_any_grew(
    hf, gpt, growth, train, recipe, tmp_path
):
    (model := gpt())(TOKENS, output_hidden_states=True)
    train(model, growth(recipe, slots=["transformer.h.0", "transformer.h.1"]))
    model.eval().save_pretrained(tmp_path / "grown")
    opened, passed_on = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "grown"), []
    model.transformer.h[1].register_forward_pre_hook(lambda _, args: passed_on.append(args[0]))
    ours, theirs = (m(TOKENS, output_hidden_states=True).hidden_states for m in (model, opened))
    assert torch.equal(ours[1], passed_on[0]) and all(map(torch.equal, ours, theirs))


def test_a_model_that_always_records_hidden_states_gets_each_of_them_once(gpt, growth, train):
    (model := gpt()).config.output_hidden_states = True
    train(model, growth("never"), num_train_epochs=2, prediction_loss_only=True)
    assert len(model(TOKENS).hidden_states) == 3
