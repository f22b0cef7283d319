"""Small models of transformers that torch cannot export, with random weights, in onnxruntime."""

import pytest
import torch
import transformers
from runtimes import ONNX_ERRORS, assert_close, in_onnxruntime

import transpile

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 50}


def built(kind, **options):
    torch.manual_seed(0)
    return kind(kind.config_class(**options)).eval()


def text(*lengths):
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask.long()}


@torch.no_grad()
def deployed(model, example, *others):
    run = in_onnxruntime(transpile.export(model, (), example))
    for inputs in (example, *others):
        assert_close(run(**inputs), model(**inputs))
    return run


def test_mixtral_with_eager_experts():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    options = {"num_local_experts": 4, "experts_implementation": "eager", "use_cache": False}
    model = built(transformers.MixtralForCausalLM, **SMALL, **heads, **options)
    one_token = text(8, 8) | {"input_ids": torch.full((2, 8), 7)}  # leaves experts idle
    deployed(model, text(8, 5), text(3, 8), one_token)


def test_longformer():
    kind = transformers.LongformerModel
    model = built(kind, **SMALL, num_attention_heads=2, attention_window=4)
    marks = torch.eye(8, dtype=torch.int64)

    def inputs(*rows):
        return text(8, 6) | {"global_attention_mask": torch.stack(rows)}

    run = deployed(model, inputs(marks[0], marks[0]), inputs(marks[3], marks[1]))
    with pytest.raises(ONNX_ERRORS):
        run(**inputs(marks[0] * 0, marks[0] * 0))


def test_the_vision_tower_of_qwen2_vl():
    kind = transformers.models.qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel
    config = transformers.Qwen2VLVisionConfig(
        depth=1, embed_dim=16, hidden_size=16, num_heads=2, patch_size=2
    )
    torch.manual_seed(0)

    def inputs(*grids):
        return {"hidden_states": torch.randn(32, 24), "grid_thw": torch.tensor(grids)}

    run = deployed(kind(config).eval(), inputs([1, 4, 4], [1, 4, 4]), inputs([1, 2, 4], [1, 6, 4]))
    with pytest.raises(ONNX_ERRORS):
        run(**inputs([2, 2, 4], [1, 4, 4]))  # three frames
