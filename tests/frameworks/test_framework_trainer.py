"""Hugging Face's Trainer, with and without PEFT."""

import peft
import pytest
import torch
import transformers
from framework_support import assert_same_weights, llama, opt, texts
from support.torch_releases import keeps_breaks_at_lookups

import transpile

STEPS = 4


class StepEnds(transformers.TrainerCallback):
    def __init__(self, graphs):
        self.graphs = graphs

    def on_step_end(self, *args, **kwargs):
        self.graphs.end_step()


def train(model, folder, graphs=None, resume=None, **options):
    """Gives each step's loss. The samples have a column that the model does not take."""
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    callbacks = [StepEnds(graphs)] if graphs else []
    trainer = transformers.Trainer(model, arguments, train_dataset=texts(), callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def loaded_whole(kind, folder):
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("make", [llama, pytest.param(opt, marks=keeps_breaks_at_lookups)])
def test_torch_compile_true(make, tmp_path, graphs, backend):
    eager, model, resumed = make(), make(), make()
    expected = train(eager, tmp_path / "eager")
    options = {"torch_compile": True, "torch_compile_backend": backend}
    assert train(model, tmp_path / "run", graphs, **options) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(model, eager)
    assert_same_weights(loaded_whole(type(model), tmp_path / "run/checkpoint-4"), model, 0)
    train(resumed, tmp_path / "resumed", graphs, tmp_path / "run/checkpoint-2", **options)
    assert_same_weights(resumed, eager)
    assert graphs.steps == [1] * (STEPS + 2)


def test_torch_alone_breaks_the_graph_there(tmp_path, graphs, monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile.__wrapped__)
    train(llama(), tmp_path, graphs, torch_compile=True, torch_compile_backend="eager")
    assert min(graphs.steps) > 1


def test_a_model_that_is_compiled_in_place(tmp_path, graphs, backend):
    eager, model = llama(), transpile.compile(llama(), inplace=True, backend=backend)
    expected = train(eager, tmp_path / "eager")
    assert train(model, tmp_path / "run", graphs) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(loaded_whole(type(eager), tmp_path / "run/checkpoint-4"), eager)
    assert graphs.steps == [1] * STEPS


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("make", "is_reentrant"),
    [(llama, False), pytest.param(opt, True, marks=keeps_breaks_at_lookups)],
)
def test_lora_with_gradient_checkpointing_and_bf16(make, is_reentrant, tmp_path, graphs, backend):
    options = {"bf16": True, "gradient_checkpointing": True}
    options["gradient_checkpointing_kwargs"] = {"use_reentrant": is_reentrant}
    start, eager, model, resumed = (with_lora(make()) for _ in range(4))
    expected = train(eager, tmp_path / "eager", **options)
    options |= {"torch_compile": True, "torch_compile_backend": backend}
    assert train(model, tmp_path / "run", graphs, **options) == pytest.approx(expected, rel=2e-3)

    def change(trained):
        pairs = zip(trained.parameters(), start.parameters(), strict=True)
        return torch.cat([(new - old).flatten() for new, old in pairs])

    assert (change(model) - change(eager)).norm() < 0.05 * change(eager).norm()
    assert_same_weights(
        peft.PeftModel.from_pretrained(make(), tmp_path / "run/checkpoint-4"), model
    )
    train(resumed, tmp_path / "resumed", graphs, tmp_path / "run/checkpoint-2", **options)
    assert (change(resumed) - change(model)).norm() < 0.01 * change(model).norm()
    assert graphs.steps == [1] * (STEPS + 2)
