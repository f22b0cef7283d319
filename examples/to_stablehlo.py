"""The whole way: source with a branch, rewritten, traced, optimised, and run as StableHLO."""

import inspect

import torch
from torch import nn

import transpile
from transpile.graph import Pipeline, to_stablehlo


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("the input holds NaN")
        if x.mean() > 0:
            return self.layer(x.relu())
        return self.layer(x.tanh())


def show(title, body):
    print(f"== {title}\n\n{str(body).strip()}\n")


def main():
    torch.manual_seed(0)
    model, x = Router().eval(), torch.rand(32, 256)

    source = f"import torch\nfrom torch import nn\n\n\n{inspect.getsource(Router)}"
    show("Rewritten", transpile.rewrite(source).code)

    traced = transpile.export(model, (x,))  # makes the same rewrite, in memory
    pipeline = Pipeline(freeze=True, verify=True)
    optimised = pipeline.run(traced)
    before, after = (str(program.graph).count("aten.linear") for program in (traced, optimised))
    show("Passes", f"{pipeline.reports[-1]}\nMatrix products: {before} before, {after} after.")

    module = to_stablehlo(optimised)
    show("StableHLO", module.text)

    for arm, given in (("first", x), ("second", -x)):
        torch.testing.assert_close(module(given), model(given), atol=1e-5, rtol=0)
        print(f"The {arm} arm is within 1e-5 of eager mode.")
    try:
        module(x * torch.nan)
    except RuntimeError as error:
        print(f"The check still raises: {error}")


if __name__ == "__main__":
    main()
