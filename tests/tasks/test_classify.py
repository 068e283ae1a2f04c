import csv
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Refused, evaluate, fit, load_config
from instep.data.fashion_mnist import CLASSES
from instep.models.torchvision_model import TorchvisionModel
from instep.tasks.class_scores import confusion_table, macro_f1
from tests.helpers import checkpoint, scores_on
from tests.tasks.examples import assert_resumes_and_evaluates, on_three_ranks


@pytest.mark.thorough
def test_ema_and_augmentation_on_three_ranks(on_ranks):
    from sklearn import metrics

    runs = on_three_ranks(
        on_ranks, "classify", ["task.ema=0.9", "data.augment=true", "model.width=8"]
    )
    done = assert_resumes_and_evaluates(runs)
    labels, predictions = (
        [row[key] for row in done.predictions] for key in ("label", "prediction")
    )
    assert [row["index"] for row in done.predictions] == [str(n) for n in range(797)]
    assert labels[:3] == ["Ankle boot", "Pullover", "Trouser"]
    assert done.metrics["test/accuracy"] == pytest.approx(
        metrics.accuracy_score(labels, predictions)
    )
    assert done.metrics["test/macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predictions, average="macro")
    )
    with (runs / "unbroken/media/test_confusion_00000006.csv").open() as file:
        matrix = [list(map(int, row[1:])) for row in list(csv.reader(file))[1:]]
    assert matrix == metrics.confusion_matrix(labels, predictions, labels=CLASSES).tolist()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6)), min_size=1, max_size=40))
def test_macro_f1_equals_scikit_learns(pairs):
    from sklearn.metrics import f1_score

    labels, predictions = torch.tensor(pairs).T
    assert macro_f1(labels, predictions) == pytest.approx(
        f1_score(labels, predictions, average="macro")
    )


def test_many_classes_give_a_list_of_mistakes():
    table = confusion_table(torch.tensor([500, 500, 7, 3]), torch.tensor([2, 2, 7, 4]), None)
    assert table.rows == [["500", "2", 2], ["3", "4", 1]]


def test_the_ema_follows_its_formula_and_is_what_gets_scored():
    settings = [
        "model=mlp",
        "task.ema=0.3",
        "debug=fast",
        "trainer.val_every=9",
        "checkpoint.every=1",
    ]
    run = fit(load_config([*settings, "trainer.max_steps=6", "run_dir=run"]))
    before, after = checkpoint("run", "previous.pt"), checkpoint("run")
    expected = 0.3 * before["task"]["average.head.bias"] + 0.7 * after["model"]["head.bias"]
    torch.testing.assert_close(after["task"]["average.head.bias"], expected, rtol=0, atol=1e-7)
    assert torch.equal(run.model.head.bias, after["task"]["average.head.bias"].cpu())


@pytest.mark.slow
def test_fine_tuning_freezes_the_backbone_with_its_statistics():
    from torchvision.models import resnet18

    pretrained = resnet18().state_dict()
    torch.save(pretrained, "weights.pth")
    settings = [
        "experiment=finetune",
        "data=sample",
        "~data.size",
        "model.weights=weights.pth",
        "debug=fast",
    ]
    run = fit(load_config([*settings, "run_dir=run", "data.batch_size=8", "trainer.device=cpu"]))
    tuned = {name.removeprefix("net."): value for name, value in checkpoint("run")["model"].items()}
    assert [n for n in tuned if not torch.equal(tuned[n], pretrained[n])] == [
        "fc.weight",
        "fc.bias",
    ]
    Path("weights.pth").unlink()
    assert evaluate(run, ["trainer.device=cpu"]).metrics == scores_on("test", run.metrics)


def test_parameter_groups_scale_the_backbones_rate():
    def one_step(name, *overrides):
        fit(
            load_config(
                [
                    "model=mlp",
                    "optimizer=sgd",
                    "debug=fast",
                    "trainer.max_steps=1",
                    f"run_dir={name}",
                    *overrides,
                ]
            )
        )
        return checkpoint(name)["model"]

    start, full = one_step("start", "optimizer.lr=0"), one_step("full")
    gentle = one_step("gentle", "task.backbone_lr_scale=0.1")
    assert torch.equal(gentle["head.weight"], full["head.weight"])
    torch.testing.assert_close(
        gentle["body.bias"], start["body.bias"].lerp(full["body.bias"], 0.1), rtol=0, atol=1e-7
    )


@pytest.mark.slow
def test_a_restored_googlenet_treats_its_input_as_the_pretrained_one_did(monkeypatch, tmp_path):
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # so that torchvision finds these weights
    cached = tmp_path / "hub/checkpoints" / Path(models.GoogLeNet_Weights.DEFAULT.url).name
    cached.parent.mkdir(parents=True)
    torch.save(models.googlenet(init_weights=False).state_dict(), cached)
    trained = TorchvisionModel("googlenet", 3, "DEFAULT").eval()
    restored = TorchvisionModel("googlenet", 3, "DEFAULT", restoring=True).eval()
    restored.load_state_dict(trained.state_dict())
    images = torch.rand(2, 3, 64, 64)
    assert torch.equal(restored(images), trained(images))


@pytest.mark.slow
def test_an_unknown_torchvision_model_is_refused():
    with pytest.raises(Refused, match="Did you mean resnet50"):
        fit(load_config(["model=resnet18", "model.name=resnet5O"]))
