"""Every config key and what it may hold. The defaults are in conf/."""

from ...utils.rules import (
    DURATION,
    FLAG,
    FRACTION,
    MODE,
    NOT_NEGATIVE,
    NULL,
    POSITIVE,
    TEXT,
    TEXTS,
    Rule,
    one_of,
    whole,
)

AUTO = one_of("auto")
LABEL = TEXT | whole(0) | NULL  # some sites number their accounts

COMMON: dict[str, Rule] = {
    "seed": whole(0),
    "run_dir": TEXT | NULL,
    "resume": TEXT | NULL,
    "init_from": TEXT | NULL,
    "trainer.gpus": whole(1) | AUTO,
    "trainer.nodes": whole(1) | AUTO,
    "trainer.device": one_of("auto", "cuda", "cpu"),
    "trainer.max_epochs": whole(1) | NULL,
    "trainer.max_steps": whole(1) | NULL,
    "trainer.max_time": DURATION | NULL,
    "trainer.val_every": whole(1) | NULL,
    "trainer.log_every": whole(1),
    "trainer.precision": one_of("auto", "fp32", "bf16", "fp16"),
    "trainer.accumulate": whole(1),
    "trainer.clip_norm": POSITIVE | NULL,
    "trainer.compile": FLAG,
    "trainer.cuda_graph": FLAG | AUTO,
    "trainer.deterministic": FLAG,
    "trainer.sync_batchnorm": FLAG,
    "trainer.find_unused_parameters": FLAG,
    "trainer.timeout": DURATION,
    "trainer.eval_samples": whole(1) | NULL,
    "trainer.overfit": FLAG,
    "trainer.profile": FLAG,
    "checkpoint.keep": whole(1),
    "checkpoint.monitor": TEXT | NULL,
    "checkpoint.mode": MODE | NULL,
    "checkpoint.every": whole(1) | NULL,
    "checkpoint.interval": DURATION,
    "early_stop.monitor": TEXT,
    "early_stop.mode": MODE,
    "early_stop.patience": whole(1),
    "early_stop.min_delta": NOT_NEGATIVE,
    "logger.kind": one_of("wandb", "tensorboard", "none"),
    "logger.project": LABEL,
    "logger.entity": LABEL,
    "logger.name": LABEL,
    "logger.group": LABEL,
    "logger.tags": TEXTS,
    "logger.mode": one_of("online", "offline") | NULL,
    "logger.upload_best": FLAG,
    "launcher.kind": one_of("local", "torchrun", "slurm"),
    "launcher.address": TEXT | NULL,
    "launcher.port": Rule("a port from 1 to 65535", lambda v: type(v) is int and 0 < v < 65536),
    "launcher.node_rank": whole(0) | NULL,
    "launcher.time": DURATION,
    "launcher.partition": LABEL,
    "launcher.account": LABEL,
    "launcher.qos": LABEL,
    "launcher.constraint": LABEL,
    "launcher.gpu_type": LABEL,
    "launcher.mem": LABEL,
    "launcher.cpus_per_gpu": whole(1),
    "launcher.options": TEXTS,
    "launcher.rehearse": FLAG,
    "data.batch_size": whole(1),
    "data.eval_batch_size": whole(1) | NULL,
    "data.num_workers": whole(0),
    "optimizer.lr": NOT_NEGATIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "optimizer.momentum": NOT_NEGATIVE,
    "optimizer.betas": Rule(
        "a list of numbers from 0 to below 1",
        lambda v: isinstance(v, list) and len(v) > 1 and all(map(FRACTION.accepts, v)),
    ),
}
_IN_EVERY_RUN = ("trainer.", "checkpoint.", "data.", "logger.kind", "launcher.kind")
REQUIRED = [key for key in COMMON if "." not in key or key.startswith(_IN_EVERY_RUN)]
EARLY_STOP_DEFAULTS = {"monitor": "val/loss", "mode": None, "patience": 3, "min_delta": 0.0}
EVAL_ONLY: dict[str, Rule] = {"ckpt": TEXT, "split": TEXT | NULL}

TARGET_SECTIONS = ("data", "model", "task", "optimizer", "schedule")  # checked by their signatures
OVERLAYS = ("experiment", "debug", "local", "sweep")  # groups that set keys of other sections
FREE_SECTION = "vars"
PATHS = ("run_dir", "resume", "init_from", "ckpt", "data.root", "data.labels")
