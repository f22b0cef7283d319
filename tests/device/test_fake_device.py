"""The harness sees what it claims to see, in programs that transpile has not touched."""

import pytest
import small_models
import torch
from fake_device import simulate

PAIR = torch.ones(8, 8), torch.ones(8, 8)


def straight(x, w):
    return (x @ w).sin()


def by_way_of_the_cpu(x, w):
    return ((x @ w).cpu() + 1).to(x.device).sin()


def branching(x, w):
    if x.sum() > 0:
        return x @ w
    return x + 1


def test_straight_code_is_one_cuda_graph_without_a_wait():
    run = simulate(straight, PAIR, mode="reduce-overhead")
    assert (len(run.graphs), len(run.partitions), run.cuda_graphs) == (1, 1, 1)
    assert run.waits == run.uncapturable == []
    assert "extern_kernels.mm" in run.host_code
    [kernel] = run.kernels
    assert "sin(" in kernel
    assert run.result.is_cuda and run.result.shape == (8, 8)


def test_work_on_the_cpu_makes_two_partitions_and_two_waits():
    run = simulate(by_way_of_the_cpu, PAIR, mode="reduce-overhead")
    assert (len(run.graphs), len(run.partitions), run.cuda_graphs) == (1, 2, 2)
    assert run.waits == ["copy to cpu", "copy to cuda"]


def test_a_captured_item_is_a_wait_in_the_host_code():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        run = simulate(lambda x, w: w[: torch.sym_max(x.long().sum().item(), 1)].sum(), PAIR)
    assert len(run.graphs) == 1 and run.waits == ["item"] and run.partitions == []


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("answer", [0, 1])
def test_a_graph_break_waits_and_takes_the_arm_of_the_answer(device, answer):
    run = simulate(branching, PAIR, device=device, answer=answer, backend="eager")
    assert run.waits == ["item"] and run.result.device.type == device
    assert ("matmul" in str(run.graphs[1].graph)) == bool(answer)


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.cpu, repr, lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x.equal(x)],
)
def test_each_read_in_python_is_one_wait(read):
    assert len(simulate(read, PAIR[:1], compiler=None).waits) == 1


def test_reads_on_the_cpu_and_copies_that_do_not_block_are_no_waits():
    def program(x):
        return x.tolist(), x.sum().item(), x.to("cuda", non_blocking=True)

    assert simulate(program, lambda: (torch.ones(3),), compiler=None).waits == []


def test_a_module_trains_on_the_device_and_the_original_stays():
    module, inputs = small_models.example()
    run = simulate(module, inputs, mode="reduce-overhead")
    assert run.result.requires_grad and run.cuda_graphs > 1
    assert run.subject.long_freq.is_cuda and run.subject.project.weight.is_cuda
    assert module.long_freq.is_cpu and module.project.weight.is_cpu


def test_autocast_takes_effect():
    def program(x, w):
        with torch.autocast("cuda"):
            return x @ w

    assert simulate(program, PAIR, backend="eager").result.dtype == torch.float16


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="needs a torch without MPS")
def test_the_device_guard_is_taken_back():
    x = simulate(lambda x: x[0], PAIR[:1], compiler=None, device="mps").result
    with pytest.raises(RuntimeError, match="not linked with support for mps"):
        x[0]
