"""An evaluation on data that the run has never seen."""

import csv

import pytest
import torch

from instep import Refused, evaluate, fit, load_config
from tests import curve, kit
from tests.data import photos
from tests.data.test_datasets import Ragged, pooled
from tests.data.test_image_folder import COLOURS, class_folders, save
from tests.data.test_untidy_files import RAMP, deep_folder
from tests.helpers import fit_tiny, scores_on
from tests.runner.jobs.test_evaluating import pytestmark  # noqa: F401


def test_with_a_collate_new_data_may_begin_with_a_sample_of_another_size():
    run = curve.train(data=Ragged, collate=pooled)
    scores = evaluate(run, overrides=["++data.train.seed=7", "++data.val.seed=8"]).metrics
    assert any(name.endswith("/loss") for name in scores)


@pytest.mark.slow
def test_a_model_trained_on_folders_predicts_on_images_without_labels():
    class_folders("a", 20)
    settings = ["data.size=12", "data.batch_size=8", "trainer.max_epochs=3", "logger=none"]
    run = fit(load_config(["data=image_folder", "data.root=a", *settings]))
    assert run.metrics["test/accuracy"] == 1
    save("new/one.jpg", COLOURS["red"], (99, 50))
    save("new/two.png", COLOURS["=1+1"])
    done = evaluate(run, ["data.root=new"])
    with (done.folder / "predictions.csv").open() as file:
        rows = [
            [row[key] for key in ("index", "label", "prediction", "path")]
            for row in csv.DictReader(file)
        ]
    assert rows == [["0", "", "red", "one.jpg"], ["1", "", "'=1+1", "two.png"]]
    assert done.metrics == {"test/samples": 2}

    assert len(next(done.batches())[0]) == 2
    save("a/red/one more.png")
    assert evaluate(run).metrics == scores_on("test", run.metrics)

    for number in range(3):
        save(f"other/red/{number}.png", COLOURS["red"], (50, 50 + number))
    assert (
        evaluate(run, ["data.root=other"]).metrics.items()
        >= {"test/accuracy": 1, "test/samples": 3}.items()
    )
    save("other/reed/a.png")
    with pytest.raises(Refused, match="does not know the class 'reed'"):
        evaluate(run, ["data.root=other"])


@pytest.mark.slow
def test_an_evaluation_uses_the_range_of_the_training_images():
    deep_folder(lambda number: (RAMP * (100 - number)).astype("float32"))
    deep_folder(lambda number: (RAMP * (50 - number)).astype("float32"), "dim")
    images, _ = next(evaluate(photos.learn(), ["data.root=dim"]).batches("all"))
    assert images.max().item() == pytest.approx(0, abs=0.01)  # mid-grey


def test_a_new_dataset_is_scored_whole_with_a_column_for_each_output(capsys):
    run = fit_tiny(
        "run",
        "data.val=null",
        "data.test=null",
        "task._target_=tests.runner.jobs.test_evaluating.Wide",
        "debug=fast",
        "trainer.eval_samples=null",
    )
    rows = evaluate(run, ["data.train.size=50", "data.train.noisy=false"]).predictions
    logits = [[float(row[f"logits_{place}"]) for place in range(3)] for row in rows]
    torch.testing.assert_close(torch.tensor(logits), run.model(kit.Points(50).points))
    assert "leaves out huge" in capsys.readouterr().err
