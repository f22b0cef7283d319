"""The observers of `torch.ao`, which Dynamo alone skips."""

import pytest
import torch
import torch.ao.quantization as quantization
from support.programs import assert_same_calls, run
from torch import nn

import transpile

CALLS = [(torch.linspace(-scale, scale, 6).view(2, 3),) for scale in (1, 3, 2)]


@pytest.mark.parametrize(
    "observer, backend",
    [
        (quantization.MovingAverageMinMaxObserver, "inductor"),
        (quantization.MovingAveragePerChannelMinMaxObserver, "aot_eager"),
        (quantization.default_fused_per_channel_wt_fake_quant, "eager"),
    ],
)
def test_one_graph_once_the_statistics_have_their_size(observer, backend):
    class Observed(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), observer(), nn.Tanh())

    compiled = run(Observed, CALLS, backend, compiler=transpile.compile)
    assert_same_calls(run(Observed, CALLS), compiled)
    assert compiled.graphs_in_last_call == 1
    assert "tanh" in compiled.graphs[-1].code and "linear" in compiled.graphs[-1].code


class ChecksInBetween(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (quantization.FusedMovingAvgObsFakeQuantize() for _ in range(2))
        self.scale = nn.Parameter(torch.ones(100))

    def forward(self, x):
        y = self.first(x)
        if (x * self.scale.mean()).max() > 2.5:
            raise ValueError("too large")
        return self.second(y * 2)


def test_an_update_before_a_check_that_fails_is_kept():
    eager, model = ChecksInBetween(), ChecksInBetween()
    for call in eager, transpile.compile(model, backend="aot_eager"):
        call(*CALLS[0])
        with pytest.raises(ValueError, match="too large"):
            call(*CALLS[1])
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
