import sys
from pathlib import Path

import pytest

from instep import Refused, fit, load_config
from tests.helpers import EVAL, TRAIN

REFUSALS = {
    "trainer.gpsu=2": "Unknown key trainer.gpsu. Did you mean trainer.gpus?",
    "+trainer.gpsu=2": "Did you mean trainer.gpus?",
    "++trainr.gpus=2": "Did you mean trainer.gpus?",
    "lr=0.1": "Did you mean optimizer.lr?",
    "modle=mlp": "Did you mean model?",
    "+model.widht=3": "Did you mean model.width?",
    "+optimizer.learning_rate=1": "Unknown key optimizer.learning_rate",
    "+data.batchsize=4": "Did you mean data.batch_size?",
    "+early_stop=loss +early_stop.patiense=2": "Did you mean early_stop.patience?",
    "early_stop.patience=2": "Add +early_stop=loss",
    "early_stop=loss": "+early_stop=loss",
    "model=cnnn": "There is no model named cnnn. Did you mean cnn?",
    "model._target_=torch.nn.Linearr": "Did you mean Linear?",
    "trainer.gpus=two": "trainer.gpus must be a whole number from 1 up or auto, not 'two'",
    "trainer.gpus=0": "trainer.gpus must be",
    "trainer.max_steps=1.5": "trainer.max_steps must be",
    "trainer.timeout=600": "a duration with a unit",
    "trainer.max_time=4:00:00": "a duration with a unit",
    "trainer.precision=16": "fp16",
    "trainer.max_epochs=null": "no length",
    "optimizer.lr=-1": "optimizer.lr must be a number from 0 up",
    "optimizer.lr=fast": "optimizer.lr must be",
    "model.dropout=1.5": "model.dropout must be a number from 0 to below 1",
    "model.hidden=0": "model.hidden must be",
    "data.augment=maybe": "true or false",
    "checkpoint=3": "checkpoint must be a section",
    "seed=${vars.nothing}": "seed: Interpolation key 'vars.nothing' not found",
    "~trainer.timeout": "The config has no trainer.timeout",
    "seed": "Write key=value",
    "trainer.gpus=17": "the limit is 16 CPU ranks",
    "trainer.gpus=8 data.batch_size=7": "smaller than 8 ranks",
    "trainer.gpus=2 trainer.accumulate=4 data.batch_size=7": "at least 8",
    "trainer.gpus=2 trainer.sync_batchnorm=true": "SyncBatchNorm needs GPUs",
    "trainer.nodes=2": "launcher=local",
    "launcher=torchrun trainer.nodes=2": "launcher.address",
    "data=image_folder": "data.root has no value",
    "data=image_folder data.root=nowhere": "nowhere does not exist",
    "data=fashion_mnist data.root=nowhere": "nowhere does not exist",
    "data.root=.": "add data=image_folder",
    "data.batch_size=3001": "3000 samples, fewer than one batch",
    "data.folds=3 data.fold=3": "from 0 to 2",
    "init_from=nowhere": "does not exist",
    "resume=nowhere": "is not a run's folder",
    "hydra.run.dir=x": "Set run_dir",
    "checkpoint.monitor=val/accuracy": "checkpoint.mode=max",
    "checkpoint.monitor=val/r2": "checkpoint.mode=max",
    "checkpoint.monitor=val/mean_IoU": "checkpoint.mode=max",
    "+early_stop=loss early_stop.monitor=val/los": "Did you mean val/loss?",
    "schedule=plateau schedule.monitor=val/auc": "val/samples, val/macro_f1",
}


@pytest.mark.parametrize("overrides", REFUSALS)
def test_bad_input_is_refused_in_a_few_lines_and_leaves_nothing(overrides):
    with pytest.raises(Refused) as refusal:
        fit(load_config(["trainer.device=cpu", *overrides.split()]))
    assert REFUSALS[overrides] in str(refusal.value) and len(str(refusal.value).splitlines()) <= 4
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("# @package _global_\ntrainer:\n  max_step: 3\n", "Did you mean trainer.max_steps?"),
        ("# @package _global_\nmodel:\n  droput: 0.1\n", "Did you mean model.dropout?"),
        ("# @package _global_\ntrainer:\n  max_time: 4:00:00\n", "a duration with a unit"),
        ("# @package _global_\ntrainer:\n\tgpus: 1\n", "line 3"),
        ("---\n# @package _global_\ndefaults:\n  - override /model: mlp\n", "very first line"),
        ("trainer:\n  gpus: 1\n", "# @package _global_"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_named(text, named):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(text)
    with pytest.raises(Refused) as refusal:
        fit(load_config(["experiment=mine"], "conf"))
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("wish", "variables", "named"),
    [
        ("cuda", {}, "trainer.device=cuda"),
        ("auto", {"SLURM_JOB_GPUS": "0,1"}, "SLURM gave this job GPUs"),
    ],
)
def test_a_promised_gpu_that_does_not_work_is_refused(wish, variables, named, monkeypatch):
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Refused, match=named):
        fit(load_config([f"trainer.device={wish}"]))


@pytest.mark.parametrize("name", ["1e-3", "2026_01", "nan", "é (1)"])
def test_a_path_stays_as_it_was_typed(name):
    assert load_config([f"run_dir={name}"]).run_dir == name


def test_a_metric_that_is_monitored_the_wrong_way_round_gets_a_warning(capsys):
    fit(
        load_config(
            ["debug=fast", "model=mlp", "+early_stop=loss", "early_stop.monitor=val/accuracy"]
        )
    )
    assert "early_stop.mode is min, so the lowest val/accuracy" in capsys.readouterr().err


def test_vars_are_free_and_text_stays_text():
    run = fit(
        load_config(
            [
                "debug=fast",
                "+vars.rate=0.5",
                "optimizer.lr=${vars.rate}",
                r"+vars.note='a \${b} 1e3'",
            ]
        )
    )
    assert (run.config.optimizer.lr, run.config.vars.note) == (0.5, "a ${b} 1e3")


@pytest.mark.parametrize(
    ("words", "status", "named"),
    [
        ((*TRAIN, "trainer.gpsu=2"), 2, "Did you mean trainer.gpus?"),
        ((*TRAIN, "+checkpoint.kep=2"), 2, "Did you mean checkpoint.keep?"),
        ((*TRAIN, "seed=1,2"), 2, "Add -m"),
        ((*TRAIN, "--help"), 0, "model: cnn,"),
        ((*TRAIN, "model=mlp", "--cfg", "job"), 0, "hidden: 128"),
        ((*EVAL,), 2, "ckpt=RUN_OR_FILE"),
        ((*EVAL, "--help"), 0, "predictions.csv"),
    ],
)
def test_the_command_answers_without_importing_torch(start, words, status, named):
    output = start(sys.executable, "-X", "importtime", *words[1:]).ends(status).output
    imported = {
        line.rpartition("|")[2].strip()
        for line in output.splitlines()
        if line.startswith("import time")
    }
    assert named in output and "Traceback" not in output
    assert "omegaconf" in imported and "torch" not in imported


def test_a_refusal_that_only_the_ranks_can_make_has_status_2_and_leaves_no_folder(start):
    done = start(
        *TRAIN,
        "trainer.gpus=2",
        "trainer.device=cpu",
        "+early_stop=loss",
        "early_stop.monitor=val/nope",
    ).ends(2)
    assert len(done.output.splitlines()) == 1 and "val/nope" in done.output
    assert not Path("runs").exists()
