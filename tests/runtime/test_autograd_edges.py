"""A joined graph has eager mode's autograd edges, whatever its caller asks of `backward`."""

import weakref

import pytest
import torch
from support.programs import assert_kept, rewritten
from support.torch_releases import fails_before, fails_from
from torch import nn
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


def twice(use, model, call):
    """The first call of a graph is isolated, and later ones may take a cheaper way."""
    first = tree_map_only(torch.Tensor, torch.clone, use(model, call))
    model.zero_grad()
    return first, use(model, call)


def seen(program, use, backend=None):
    torch.manual_seed(0)
    model = program()
    if backend is None:
        return twice(use, model, model)
    torch._dynamo.reset()
    counters.clear()
    found = twice(use, model, torch.compile(model, backend=backend))
    assert not counters["graph_break"] and not counters["unimplemented"]
    return found


def assert_as_eager(program, use, backend="aot_eager"):
    expected = seen(program, use)
    torch.testing.assert_close(seen(rewritten(program), use, backend), expected)
    return expected[0]


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def unused(found):
    return {name.split(".")[0] for name, gradient in found.items() if gradient is None}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)


class TwoArms(Heads):
    def forward(self, x):
        if x.sum() > 0:
            y = self.a(x)
        else:
            y = self.b(x)
        return y.square()


class Nested(Heads):
    def forward(self, x):
        if x.sum() > 0:
            x = self.a(x)
        elif x.sum() < -5:
            x = self.b(x)
        return x * 2


class AddsInPlace(Heads):
    def forward(self, x):
        h = self.b(x) + 1
        if x.sum() > 0:
            h += self.a(x)
        return h.square()


class LayerDrop(Heads):
    def forward(self, x):
        x = self.c(x)
        for layer in (self.a, self.b):
            if torch.rand([]) < 0.5:
                x = x + layer(x).tanh()
        return x


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "program, without", [(TwoArms, "ac"), (Nested, "abc"), (AddsInPlace, "ac")]
)
def test_an_arm_that_is_not_taken_leaves_its_gradients_none(program, without, backend):
    def use(model, call):
        call(-torch.ones(2, requires_grad=True)).sum().backward()
        first = {name: g if g is None else g.clone() for name, g in gradients(model).items()}
        call(torch.ones(2, requires_grad=True) * 1).sum().backward()
        return first, gradients(model)

    assert unused(assert_as_eager(program, use, backend)[0]) == set(without)


def test_seeded_layerdrop_trains_to_the_same_weights_under_inductor():
    def use(model, call):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            call(torch.ones(2)).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    assert_as_eager(LayerDrop, use, "inductor")


def test_the_hooks_of_an_unused_parameter_do_not_run():
    def use(model, call):
        calls = []
        for layer in (model.a, model.b):
            layer.bias.register_hook(lambda gradient: calls.append(1) or gradient * 2)
            layer.bias.register_post_accumulate_grad_hook(lambda _: calls.append(1))
        call(torch.ones(2)).sum().backward()
        return len(calls), gradients(model)

    assert assert_as_eager(TwoArms, use)[0] == 2


def test_a_result_needs_gradients_only_if_the_taken_arm_gives_them():
    def use(_, call):
        return [call(x).requires_grad for x in (torch.ones(2), -torch.ones(2))]

    assert assert_as_eager(Nested, use) == [True, False]


class WithMetric(Heads):
    def forward(self, x):
        h = self.a(x)
        loss = h.square().mean()
        if torch.isnan(loss):
            raise ValueError("diverged")
        return loss, (h - h.detach()).abs().sqrt().mean()


class WithFeatures(Heads):
    def forward(self, x):
        features = self.a(x).tanh()
        if torch.isnan(features).any():
            raise ValueError("diverged")
        return self.b(features).square().mean(), features, self.c(features).log().mean()


class Independent(Heads):
    def forward(self, x):
        first = self.a(x).square().mean()
        if torch.isnan(first):
            raise ValueError("diverged")
        return first, self.b(x).square().mean()


class TwoInputs(Heads):
    def forward(self, x, y):
        first = x.square().mean()
        if torch.isnan(first):
            raise ValueError("diverged")
        return first, y.square().mean()


def first_result_only(model, call):
    call(torch.ones(2))[0].backward()
    return gradients(model)


@pytest.mark.parametrize(
    "program, without, backend",
    [
        (WithMetric, "bc", "aot_eager"),
        (WithMetric, "bc", "inductor"),
        (WithFeatures, "c", "aot_eager"),
        (WithFeatures, "c", "eager"),
        (Independent, "bc", "aot_eager"),
    ],
)
def test_a_result_that_nobody_differentiates_reaches_no_gradient(program, without, backend):
    found = assert_as_eager(program, first_result_only, backend)
    assert unused(found) == set(without) and found["a.weight"].isfinite().all()


def test_independent_losses_may_run_backward_apart_with_a_step_between():
    def use(model, call):
        first, second = call(torch.ones(2))
        first.backward()
        torch.optim.SGD(model.a.parameters(), lr=0.1).step()
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            second.backward()
        return gradients(model)

    assert_as_eager(Independent, use, "eager")


class Shifts(Heads):
    def forward(self, x):
        return x + self.a.bias if x.sum() > 0 else x - self.b.bias


def test_a_result_that_saves_no_tensor_may_run_backward_twice():
    def use(model, call):
        result = call(torch.ones(2)).sum()
        result.backward()
        result.backward()
        return gradients(model)

    assert_as_eager(Shifts, use)


def test_code_before_the_graph_is_not_reached_through_an_unused_result():
    def use(model, call):
        before = torch.ones(2, requires_grad=True)
        first, second = call(before.exp(), before.sin())
        first.backward()
        second.backward()
        return before.grad

    assert_as_eager(TwoInputs, use)


def test_results_share_one_backward():
    runs = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            results = compiled(*args)
            results[0].grad_fn.register_hook(lambda *_: runs.append(1))
            return results

        return run

    def use(model, call):
        sum(call(torch.ones(2))).backward()
        return gradients(model)

    assert_as_eager(Independent, use, backend)
    assert len(runs) == 2  # one for each of the two calls


def test_the_graph_may_be_retained_after_a_step_that_did_not():
    def use(model, call):
        first_result_only(model, call)
        loss = call(torch.ones(2))[0]
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert_as_eager(WithFeatures, use)


def test_saved_tensors_are_freed_by_backward():
    saved = []

    class Holder(list):
        pass

    def pack(tensor):
        saved.append(weakref.ref(holder := Holder([tensor.detach()])))
        return holder

    def use(_, call):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda holder: holder[0]):
            results = call(torch.ones(2))
        results[0].backward()
        return [holder() for holder in saved]

    for held in seen(rewritten(WithFeatures), use, "aot_eager"):
        assert held and not any(held)


def by_grad(model, loss, features):
    return torch.autograd.grad(loss, features)


def by_retain_grad(model, loss, features):
    features.retain_grad()
    (loss + features.sum()).backward()
    return features.grad, gradients(model)


def by_hook(model, loss, features):
    features.register_hook(torch.neg)
    loss.backward()
    return gradients(model)


def by_penalty(model, loss, features):
    (slope,) = torch.autograd.grad(loss, features, create_graph=True)
    slope.square().sum().backward()
    return gradients(model)


@pytest.mark.parametrize("watch", [by_grad, by_retain_grad, by_hook, by_penalty])
def test_a_result_from_before_the_break_gets_the_gradient_of_a_later_one(watch):
    assert_as_eager(WithFeatures, lambda model, call: watch(model, *call(torch.ones(2))[:2]))


class UsedByArms(Heads):
    def forward(self, x):
        features = self.c(x)
        features.relu_()
        y = self.a(features) if x.sum() > 0 else self.b(features)
        return nn.functional.dropout(y).square().mean(), features


def by_grad_with_a_weight(model, loss, features):
    return torch.autograd.grad(loss + features.sum(), [features, model.c.weight])


@pytest.mark.parametrize("watch", [by_retain_grad, by_grad_with_a_weight])
def test_so_does_one_that_is_written_in_place_and_that_only_arms_use(watch):
    assert_as_eager(UsedByArms, lambda model, call: watch(model, *call(-torch.ones(8, 2))))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Reverses(TwoArms):
    def forward(self, x):
        h = super().forward(x)
        return h, Reverse.apply(h)


class Broadcasts(TwoArms):
    def forward(self, x):
        return torch.broadcast_tensors(super().forward(x), self.c.bias[:1].exp())


class Maps(TwoArms):
    def forward(self, x):
        h = super().forward(x)
        return h, torch.vmap(lambda item: item * self.c.bias)(h)


class Renormalises(TwoArms):
    def forward(self, x):
        self.c.weight.data = self.c.weight.data / 2
        return self.c(super().forward(x))


@pytest.mark.parametrize("program", [Reverses, Broadcasts, Maps])
def test_no_gradient_is_lost(program):
    def use(model, call):
        first, second = call(torch.ones(2))
        (first.sum() + 3 * second.sum()).backward()
        return gradients(model)

    assert_as_eager(program, use)


def test_a_weight_whose_data_is_assigned_keeps_the_break():
    assert_kept(Renormalises, [(torch.ones(2),), (-torch.ones(2),)], "assigns to the `.data`")


class DropsOutOfBoth(Independent):
    def forward(self, x):
        print("step")
        return super().forward(nn.functional.dropout(x))


def test_a_result_may_wait_for_its_backward_past_the_next_call(capsys):
    def use(model, call):
        waiting = []
        for _ in range(2):
            first, second = call(torch.ones(8, 2))
            first.backward()
            waiting.append(second)
        sum(waiting).backward()
        return gradients(model), capsys.readouterr().out.count("step")

    assert_as_eager(DropsOutOfBoth, use)


def test_a_logged_result_does_not_keep_earlier_steps_alive():
    def use(model, call):
        logged, batches = [], []
        for _ in range(3):
            x = torch.ones(2)
            first, second = call(x)
            first.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            logged.append(second)
            batches.append(weakref.ref(x))
        return [batch() is None for batch in batches]

    assert seen(rewritten(Independent), use, "aot_eager")[1] == [True, True, False]


class Critic(Heads):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(2), nn.Dropout(0.3)

    def forward(self, x):
        for layer in (self.a, self.b):
            if x.sum() > 100:
                x = self.c(x)
            x = self.dropout(self.norm(layer(x))).tanh()
        return x


def test_a_frame_that_torch_leaves_eager_still_takes_a_gradient_penalty():
    def use(model, call):
        x = torch.randn(5, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients(model), model.state_dict(), torch.get_rng_state()

    assert unused(assert_as_eager(Critic, use)[0]) == {"c"}


@fails_from((2, 16), "Dynamo leaves a frame with a dual input to Python")
def test_a_frame_that_torch_leaves_eager_still_has_a_forward_mode_derivative():
    def use(_, call):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
            return forward_ad.unpack_dual(call(dual)).tangent

    assert_as_eager(LayerDrop, use)


class DropsOut(TwoArms):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


@fails_before((2, 13), "AOTAutograd raises only if a saved tensor requires a gradient")
def test_a_second_derivative_that_cannot_be_computed_raises():
    def use(model, call):
        x = torch.ones(2, requires_grad=True)
        result = call(x).sum()
        (slope,) = torch.autograd.grad(result, x, create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            (result + slope.sum()).backward()

    seen(rewritten(DropsOut), use, "aot_eager")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt() if x.min() > 0 else x * 2


def test_anomaly_detection_ignores_the_arm_that_is_not_taken():
    def use(_, call):
        x = torch.tensor([-1.0, 2.0], requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            call(x).sum().backward()
            with pytest.raises(RuntimeError, match="nan"):
                call(x).backward(torch.full((2,), torch.nan))
        return x.grad

    assert_as_eager(Root, use, "eager")


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_graph_repeats_it(is_reentrant):
    def use(model, call):
        x = torch.ones(2, requires_grad=True)
        checkpoint(call, x, use_reentrant=is_reentrant).sum().backward()
        return x.grad, gradients(model)

    assert_as_eager(TwoArms, use)


class PrintsAndLooksUp(Heads):
    def forward(self, x):
        print("step")
        return self.a(x)[x.long()].square()


def test_a_checkpoint_may_stop_a_graph_that_has_a_fallback():
    def use(model, call):
        checkpoint(call, torch.ones(2), use_reentrant=False).sum().backward()
        return gradients(model)

    assert_as_eager(PrintsAndLooksUp, use)


class Checkpointed(TwoArms):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_branch_inside_a_checkpoint_leaves_its_gradients_none():
    model = rewritten(Checkpointed)()
    torch.compile(model, backend="aot_eager")(torch.ones(2)).sum().backward()
    assert unused(gradients(model)) == {"b", "c"}


class Accumulates(TwoArms):
    def forward(self, x, total):
        total += super().forward(x)
        return total.tanh()


def test_an_input_that_is_written_keeps_its_history():
    def use(model, call):
        total = torch.zeros(2)
        call(torch.ones(2), total)
        total.sum().backward()
        return total.detach(), gradients(model)

    assert_as_eager(Accumulates, use)


def test_backward_may_run_inside_a_compiled_step():
    def step(model):
        model(torch.ones(2)).sum().backward()
        return gradients(model)

    torch._dynamo.reset()
    model = rewritten(TwoArms)()
    assert unused(torch.compile(step, backend="aot_eager")(model)) == {"b", "c"}
