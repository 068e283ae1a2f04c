import functools
import gzip
import http.server
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from instep import Plan, Refused, RunFailed, fit, load_config
from instep.data import fashion_mnist
from tests import ROOT
from tests.helpers import contents

pytestmark = pytest.mark.thorough


def test_the_sample_is_small_and_has_prime_splits():
    assert sum(path.stat().st_size for path in fashion_mnist.SAMPLE.iterdir()) < 2_000_000
    sizes = {name: split.size for name, split in fashion_mnist.sample().splits.items()}
    assert sizes == {"train": 3000, "val": 503, "test": 797}


@pytest.mark.skipif(
    not fashion_mnist.DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist"
)
def test_the_script_cuts_the_sample_and_validation_comes_from_the_training_set(tmp_path):
    script = [
        sys.executable,
        ROOT / "scripts" / "cut_sample.py",
        fashion_mnist.DEBIAN,
        "--out",
        tmp_path,
    ]
    subprocess.run(script, check=True)
    np.testing.assert_equal(fashion_mnist.read(tmp_path), fashion_mnist.read(fashion_mnist.SAMPLE))
    sizes = {
        name: split.size
        for name, split in fashion_mnist.whole(str(fashion_mnist.DEBIAN)).splits.items()
    }
    assert sizes == {"train": 57000, "val": 3000, "test": 10000}


@pytest.fixture
def mirror():
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(
        Handler, directory=shutil.copytree(fashion_mnist.SAMPLE, Path("served").absolute())
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("data").mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        yield (
            [
                "data=fashion_mnist",
                "data.root=data",
                "debug=fast",
                "trainer.device=cpu",
                f"data.mirror={url}",
            ],
            asked,
        )
        server.shutdown()


@pytest.mark.slow
def test_three_ranks_download_each_archive_once(mirror):
    overrides, asked = mirror
    fit(load_config([*overrides, "trainer.gpus=3"]))
    before = contents("data")
    fit(load_config(overrides))
    assert asked == [f"/{name}" for name in fashion_mnist.ARCHIVES] and contents("data") == before


@pytest.mark.slow
def test_a_failed_download_ends_all_ranks_with_its_cause(mirror):
    overrides, _ = mirror
    with pytest.raises(RunFailed, match=r"could not be downloaded.*404"):
        fit(load_config([*overrides, f"{overrides[-1]}/nothing", "trainer.gpus=2"]))


@pytest.mark.parametrize(("cut", "named"), [(-9, "cut short"), (None, "another checksum")])
def test_a_download_that_is_not_the_official_file_is_not_kept(mirror, cut, named):
    name, url = "t10k-labels-idx1-ubyte.gz", mirror[0][-1].partition("=")[2]
    labels = bytes([0, 0, 8, 1]) + (10_000).to_bytes(4) + bytes(10_000)
    Path("served", name).write_bytes(gzip.compress(labels)[:cut])
    with pytest.raises(RunFailed, match=f"{name} .*{named}"):
        fashion_mnist.locate("data", url)
    assert not list(Path("data").glob(f"*{name}*"))


@pytest.mark.skipif(not fashion_mnist.DEBIAN.exists(), reason="needs dataset-fashion-mnist")
def test_the_official_files_pass(mirror, capsys):
    shutil.copytree(fashion_mnist.DEBIAN, "served", dirs_exist_ok=True)
    fashion_mnist.locate("data", mirror[0][-1].partition("=")[2])
    assert "official" not in capsys.readouterr().err


def test_a_damaged_archive_is_named():
    for name in fashion_mnist.ARCHIVES:
        Path(name).write_bytes((fashion_mnist.SAMPLE / name).read_bytes()[:300])
    with pytest.raises(Refused, match=r"train-images-idx3-ubyte\.gz is damaged"):
        fashion_mnist.whole(".")


@pytest.mark.slow
def test_cifar10_is_read_from_its_own_format(monkeypatch):
    from torchvision.datasets import CIFAR10

    from instep.data.cifar10 import cifar10

    pixels = np.random.RandomState(0).randint(256, size=(40, 3072), dtype=np.uint8)
    Path(CIFAR10.base_folder).mkdir()
    files = {
        "batch": {"data": pixels, "labels": [0, 1] * 20},
        "batches.meta": {"label_names": ["a", "b"]},
    }
    for name, content in files.items():
        Path(CIFAR10.base_folder, name).write_bytes(pickle.dumps(content))
    for name in ("train_list", "test_list"):  # these files are made up, so they have no checksum
        monkeypatch.setattr(CIFAR10, name, [["batch", None]])
    monkeypatch.setitem(CIFAR10.meta, "md5", None)

    _, (images, _) = next(cifar10(".").splits["test"].eval_batches(Plan(0, 1, 40)))
    assert torch.equal(((images + 1) * 127.5).round().flatten(1), torch.tensor(pixels).float())
    run = fit(
        load_config(
            ["data=cifar10", "data.root=.", "data.batch_size=8", "debug=fast", "model=resnet18"]
        )
    )
    assert run.model(images).shape == (40, 2)
