import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from framework_support import assert_same_weights, llama, texts

BATCHES = [torch.stack([one["input_ids"] for one in texts()[at : at + 2]]) for at in range(4)]


def train(graphs, batches, load=None, save=None, **plugin):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, dynamo_plugin=TorchDynamoPlugin(**plugin))
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    if load:
        accelerator.load_state(load)
    graphs.steps.clear()
    for step, tokens in enumerate(batches, 1):
        accelerator.backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
        optimizer.step()
        optimizer.zero_grad()
        graphs.end_step()
        if save and step == 2:
            accelerator.save_state(save)
    return accelerator.unwrap_model(model, keep_torch_compile=False)


@pytest.mark.parametrize("is_regional", [False, True])
def test_a_prepared_model_trains_saves_and_resumes(is_regional, tmp_path, graphs, backend):
    eager = train(graphs, BATCHES, backend="no")
    plugin = {"backend": backend, "use_regional_compilation": is_regional}
    model = train(graphs, BATCHES, save=tmp_path / "state", **plugin)
    assert_same_weights(model, eager)
    # The regions are the embedding, RoPE, two layers, the norm and the head.
    assert graphs.steps == [6 if is_regional else 1] * 4
    assert_same_weights(train(graphs, BATCHES[2:], load=tmp_path / "state", **plugin), eager)
    model.save_pretrained(tmp_path / "model")
    assert_same_weights(type(model).from_pretrained(tmp_path / "model"), eager)
