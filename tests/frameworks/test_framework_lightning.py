"""Lightning, with torchmetrics and `self.log`."""

import json
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from framework_support import assert_same_weights
from support.projects import python, write
from support.torch_releases import fails_before, keeps_breaks_at_lookups
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

BATCHES, VALIDATIONS = 10, 2


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)

    def forward(self, x):
        h = self.first(x)
        if h.abs().max() > 2:
            h = h / 2
        return self.last(h.relu())

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.accuracy(logits, y)
        self.log("loss", loss, on_epoch=True)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("confidence", logits.softmax(-1).amax(-1).mean())
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.auroc.update(self(x), y)
        self.log("auroc", self.auroc)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class UsesResults(Classifier):
    def __init__(self):
        super().__init__()
        f1 = torchmetrics.F1Score("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection([f1, self.auroc.clone()])
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        accuracy = self.accuracy(logits.argmax(-1), y)
        loss = F.cross_entropy(logits, y)
        self.mean.update(loss)
        self.log_dict({"accuracy": accuracy, "loss": loss.item(), "mean": self.mean})
        self.log_dict(self.scores(logits.softmax(-1), y))
        return {"loss": loss, "accuracy": accuracy}


class SharesAStep(Classifier):
    def step(self, batch, stage):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        accuracy = torchmetrics.functional.accuracy(logits, y, "multiclass", num_classes=3)
        for name, value in {"loss": loss, "accuracy": accuracy}.items():
            self.log(f"{stage} {name}", value)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "training")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "validation")


class Experts(Classifier):
    """It needs torch's capture flags."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 2), nn.ModuleList(nn.Linear(8, 8) for _ in "ab")

    def forward(self, x):
        h = self.first(x)
        choice, out = self.router(h).argmax(-1), torch.zeros_like(h)
        for number, expert in enumerate(self.experts):
            rows = torch.where(choice == number)[0]
            if rows.numel() > 0:
                out = out.index_add(0, rows, expert(h[rows]))
        return self.last(out)


class Steps(lightning.Callback):
    def __init__(self, graphs):
        self.graphs, self.logged = graphs, []

    def on_train_batch_end(self, trainer, *args):
        self.graphs.end_step()
        self.logged.append({name: one.clone() for name, one in trainer.callback_metrics.items()})

    on_validation_batch_end = on_train_batch_end


def loader(batches):
    torch.manual_seed(1)
    return DataLoader(TensorDataset(torch.randn(8 * batches, 4), torch.arange(8 * batches) % 3), 8)


def fit(model, graphs, folder, resume=None):
    """Gives what has been logged by the end of each step, and of the run."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [steps := Steps(graphs), saver]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, callbacks=callbacks, **quiet
    )
    graphs.steps.clear()
    trainer.fit(model, loader(BATCHES), loader(VALIDATIONS), ckpt_path=resume)
    return [*steps.logged, trainer.callback_metrics]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        Classifier,
        UsesResults,
        pytest.param(
            SharesAStep, marks=fails_before((2, 13), "Dynamo cannot trace torchmetrics' enum")
        ),
        pytest.param(Experts, marks=keeps_breaks_at_lookups),
    ],
)
def test_a_step_is_one_graph(kind, tmp_path, graphs, backend):
    eager, model, resumed = kind(), kind(), kind()
    expected = fit(eager, graphs, tmp_path / "eager")
    logged = fit(torch.compile(model, backend=backend), graphs, tmp_path / "run")
    torch.testing.assert_close(logged, expected, rtol=1e-4, atol=1e-5)
    assert graphs.steps == [1] * 2 * (BATCHES + VALIDATIONS)
    assert graphs.compiled == 2, "one for training, and one for validation"
    assert_same_weights(model, eager)
    assert_same_weights(kind.load_from_checkpoint(tmp_path / "run/epoch=1.ckpt"), model, 0)
    checkpoint = tmp_path / "run/epoch=0.ckpt"
    fit(torch.compile(resumed, backend=backend), graphs, tmp_path / "resumed", checkpoint)
    assert graphs.steps == [1] * (BATCHES + VALIDATIONS)
    assert_same_weights(resumed, eager)


def test_explain_points_at_the_scripts_own_lines(tmp_path):
    script = f"""
        import sys
        sys.path += {[str(folder) for folder in Path(__file__).parents[:2]]}
        from test_framework_lightning import *

        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False)
        trainer.fit(torch.compile(Classifier()), loader(3))
    """
    write(tmp_path, {"train.py": script})
    done = python("-m", "transpile", "explain", "--json", "r.json", "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "transpile run --patch-torch train.py" in done.stderr
    (model,) = json.loads((tmp_path / "r.json").read_text())["models"]
    kept = [one for one in model["breaks"] if one["status"] == "kept" and not one["caused_by"]]
    assert kept and not any(one["installed"] for one in kept)
    assert all(one["advice"].startswith("nothing") for one in kept)


def test_fabric_takes_a_compiled_model(graphs, backend):
    model, x = Classifier(), torch.randn(8, 4)
    compiled = lightning.Fabric(accelerator="cpu").setup(torch.compile(model, backend=backend))
    torch.testing.assert_close(compiled(x), model(x))
    assert graphs.runs == 1
