import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from framework_support import assert_same_weights


def unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        layers_per_block=2,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def small_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"layers_per_block": 1, "block_out_channels": (8,), "norm_num_groups": 2}
    return diffusers.UNet2DModel(8, add_attention=False, **blocks, **sizes).eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


# The first two go into the graph. PNDM keeps a break, and so runs after the graph.
@pytest.mark.parametrize("name", ["DDIMScheduler", "EulerDiscreteScheduler", "PNDMScheduler"])
def test_a_step_with_its_scheduler_is_one_graph(name, graphs, backend):
    model, scheduler = small_unet(), getattr(diffusers, name)()

    def step(x, t):
        noise = model(scheduler.scale_model_input(x, t), t).sample
        return scheduler.step(noise, t, x).prev_sample

    @torch.no_grad()
    def sample(step):
        scheduler.set_timesteps(12)
        x = torch.randn(1, 3, 8, 8, generator=torch.manual_seed(1)) * scheduler.init_noise_sigma
        graphs.steps.clear()
        for t in scheduler.timesteps:
            x = step(x, t)
            graphs.end_step()
        return x

    expected, compiled = sample(step), torch.compile(step, backend=backend)
    for _ in range(2):
        assert_close(sample(compiled), expected)
        assert graphs.steps == [1] * len(scheduler.timesteps)
    assert graphs.compiled <= 3


def test_a_pipeline_whose_unet_is_compiled(tmp_path, graphs, backend):
    def images(pipeline):
        options = {"num_inference_steps": 4, "output_type": "np"}
        return torch.tensor(pipeline(generator=torch.manual_seed(1), **options).images)

    pipeline = diffusers.DDIMPipeline(small_unet(), diffusers.DDIMScheduler())
    expected = images(pipeline)
    pipeline.unet = torch.compile(pipeline.unet, backend=backend)
    assert_close(images(pipeline), expected)
    assert (graphs.compiled, graphs.runs) == (1, 4)
    pipeline.save_pretrained(tmp_path)
    assert_same_weights(diffusers.DDIMPipeline.from_pretrained(tmp_path).unet, small_unet(), 0)


class Rescaling(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        out = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)
        if out.abs().max() > 0.7:
            out = out / 2
        return out


def test_repeated_blocks_share_one_graph(tmp_path, graphs, backend):
    def train(model, steps):
        model.set_attn_processor(Rescaling())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        graphs.steps.clear()
        for step in steps:
            torch.manual_seed(step)
            x, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 8)
            optimizer.zero_grad()
            (model(x, step, text).sample - x).square().mean().backward()
            optimizer.step()
            graphs.end_step()
        return model

    eager, model = train(unet(), range(4)), unet()
    model.compile_repeated_blocks(backend=backend)
    train(model, range(2)).save_pretrained(tmp_path)
    blocks = sum(type(one).__name__ == "BasicTransformerBlock" for one in model.modules())
    assert blocks == 3 and graphs.steps == [blocks] * 2
    resumed, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()), info
    resumed.compile_repeated_blocks(backend=backend)
    assert_same_weights(train(resumed.train(), range(2, 4)), eager)
    assert graphs.steps == [blocks] * 2 and graphs.compiled == 1
