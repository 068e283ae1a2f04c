"""No secret is in anything that a run writes, and a resume reads it again from its source."""

import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from instep import Refused, evaluate, fit, load_config, load_run
from instep.runner.config import masks
from instep.utils import files
from instep.utils.secrets import redact, redact_file
from tests import ROOT, curve
from tests.helpers import CONF, contents

# Put together here, or the copy of this file that a run keeps would hold them.
TYPED, EXPORTED, LOCAL, IN_SCRIPT = (f"{word}-7Qx{2**30}" for word in ("a", "b", "c", "d"))
SHAPED = "hf_" + "aB" * 17


def gated(token, url, api_key=None, eos_token="</s>"):
    assert (token, url, api_key or LOCAL) == (TYPED, f"db://me:{EXPORTED}@host/table", LOCAL)
    print("Logging in with", token)
    return curve.mlp()


WORDS = [f"+model.token={TYPED}", "+model.url='db://me:${oc.env:DB_PASSWORD}@host/table'"]


def files_with(secrets, folder):
    found = contents(folder)
    for name in [name for name in found if name.suffix == ".zip"]:
        with zipfile.ZipFile(io.BytesIO(found[name])) as archive:
            found |= {name / inner: archive.read(inner) for inner in archive.namelist()}
    return [name for name, text in found.items() if any(s.encode() in text for s in secrets)]


@pytest.mark.thorough
def test_a_command_stores_no_secret_and_a_resume_reads_them_again(start):
    for name in ("src", "conf", "slurm"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("experiment/curve", "model/bare", "task/scripted"):
        shutil.copy(CONF / f"{name}.yaml", f"conf/{name}.yaml")
    author = ["-c", "user.name=test", "-c", "user.email="]
    for words in (["init", "-q"], ["add", "slurm"], [*author, "commit", "-qm", "first"]):
        subprocess.run(["git", *words], check=True)
    with Path("slurm/multinode.sh").open("a") as script:
        script.write(f"export HF_TOKEN={IN_SCRIPT}\n")
    local = f"# @package _global_\nvars:\n  api_key: {LOCAL}\n"
    Path("conf/local/default.yaml").write_text(local)

    train, env = (sys.executable, "src/train.py"), {"DB_PASSWORD": EXPORTED}
    words = curve.overrides(*WORDS, "+model.api_key=${vars.api_key}", model=gated)
    first = start(*train, *words, "run_dir=run", "logger=wandb", "trainer.gpus=2", env=env).ends()
    resume = [*train, "resume=run", "trainer.max_steps=9", "trainer.gpus=1"]
    assert "Give model.token=... again" in start(*resume, env=env).ends(2).output
    second = start(*resume, f"model.token={TYPED}", env=env).ends()

    assert files_with([TYPED, EXPORTED, LOCAL, IN_SCRIPT], "run") == []
    assert TYPED not in first.output + second.output and "in with REDACTED" in first.output
    assert "+export HF_TOKEN=REDACTED" in Path("run/launch-1.diff").read_text()
    assert load_run("run").config.model.url == "db://me:<secret:DB_PASSWORD>@host/table"


@pytest.mark.slow
def test_from_python_a_run_keeps_its_secrets_and_a_stored_one_names_the_variable(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", EXPORTED)
    run = curve.train(*WORDS, model=gated)
    assert evaluate(run).metrics["val/loss"] == run.metrics["val/loss"] and run.model
    with pytest.raises(Refused, match="export INSTEP_MODEL_TOKEN"):
        assert load_run("run").model
    monkeypatch.setenv("INSTEP_MODEL_TOKEN", TYPED)
    assert load_run("run").model
    monkeypatch.delenv("DB_PASSWORD")
    with pytest.raises(Refused, match="export DB_PASSWORD"):
        fit(load_config(["resume=run", "trainer.max_steps=9"]))


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("password", "abc", "<secret:data.password>"),
        ("hf_token", TYPED, "<secret:data.hf_token>"),
        ("apiKey", TYPED, "<secret:data.apiKey>"),
        ("anything", SHAPED, "<secret:data.anything>"),
        ("anything", "hunter2", "<secret:LAB_PASSWORD>"),
        ("dsn", "user=me pass" + "word=abc", "user=me pass" + "word=<secret:data.dsn>"),
        ("wandb_key", TYPED, "<secret:data.wandb_key>"),
        ("db_pass", "a!b$c", "<secret:data.db_pass>"),
        ("api_keys", [TYPED], ["<secret:data.api_keys.0>"]),
        ("secret_access_key", "/" + "aB3" * 13, "<secret:data.secret_access_key>"),
        ("url", f"https://{'aB3' * 9}@host/x", "https://<secret:data.url>@host/x"),
        ("url", "http://host:80/a@b", "http://host:80/a@b"),
        ("n_secret", 32, 32),
        ("token", "cls_token", "cls_token"),
        ("credentials", "lab.json", "lab.json"),
        ("pool", "postgres", "postgres"),
        ("max_tokens", 1000, 1000),
        ("eos_token", "<|endoftext|>", "<|endoftext|>"),
        ("pad_token", "endoftext", "endoftext"),
        ("token", True, True),
        ("key", "image_features", "image_features"),
        ("credentials", "/etc/lab.json", "/etc/lab.json"),
        ("root", "/data/postgres", "/data/postgres"),
    ],
)
def test_what_is_masked(key, value, stored, monkeypatch):
    monkeypatch.setenv("LAB_PASSWORD", "hunter2")
    monkeypatch.setenv("PGPASSWORD", "postgres")
    config = {"data": {key: value}}
    assert masks.masked(config) == {"data": {key: stored}}
    assert masks.revealed(masks.masked(config), lambda: config) == config


@pytest.mark.parametrize(
    ("name", "line", "has_one"),
    [
        ("a.sh", "export WANDB_API_KEY='{}'", True),
        ("a.sh", "python train.py +model.token={} seed=1", True),
        ("a.yaml", "  secret_key: {}  # ours", True),
        ("a.py", 'os.environ["HF_TOKEN"] = "{}"', True),
        ("a.py", 'os.environ.get("DB_PASSWORD", "{}")', True),
        ("a.py", 'wandb.login(key="{}")', True),
        ("a.sh", 'curl -H "Authorization: Bearer {}"', True),
        ("a.yaml", "login: ${{oc.env:DB_PASSWORD,{}}}", True),
        ("a.py", 'print("secret:", {}, "bits")', False),
        ("a.sh", "export HF_TOKEN=${}", False),
        ("a.yaml", "max_tokens: {}", False),
        ("a.py", "load(token={})", False),
    ],
)
def test_what_is_taken_out_of_a_file(name, line, has_one):
    value = "never" + "Seen123" * 3
    assert redact_file(line.format(value), name) == line.format("REDACTED" if has_one else value)


def test_output_about_a_models_tokens_stays_as_it_is():
    line = "next token: 0.91234567 and loss 0.91234567; top token: Washington"
    assert redact(line) == line


def test_a_table_holds_no_known_secret(monkeypatch):
    monkeypatch.setenv("LAB_PASSWORD", EXPORTED)
    files.write_csv(Path("a.csv"), ["text"], [[f"it is {EXPORTED}"], ["token: another1one"]])
    assert Path("a.csv").read_text().splitlines()[1:] == ["it is REDACTED", "token: another1one"]
