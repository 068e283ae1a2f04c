"""Fashion-MNIST (Zalando Research, MIT licence): the whole set, and the sample that ships here."""

import gzip
import hashlib
import zlib
from pathlib import Path

import numpy as np
import torch

from ..engine.data import Data
from ..loading import splitting
from ..loading.images import Labelled, ShiftAndFlip, on_device
from ..utils import files
from ..utils.errors import Refused, RunFailed
from ..utils.logging.console import say, warn
from ..utils.project import cache_folder
from ..utils.rules import Count, Fraction, Index

CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The start of the SHA-256 of the pixels or labels. Mirrors compress them in different ways.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "2e487a6c89124f78f2d7521542223caf",
    "train-labels-idx1-ubyte.gz": "657fbd221bfc9f4198cc14b5619cc33e",
    "t10k-images-idx3-ubyte.gz": "c867c93ff95360594e8ec3287995350b",
    "t10k-labels-idx1-ubyte.gz": "3d0e6c6ea990b53b6f8f500a41cac938",
}
ARCHIVES = list(CHECKSUMS)
MIRROR = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
SAMPLE = Path(__file__).with_name("sample")
SAMPLE_VAL = 503  # the last of the sample's training images


def whole(
    root: str | None = None,
    mirror: str = MIRROR,
    augment: bool = False,
    val_fraction: Fraction = 0.05,
    folds: Count | None = None,
    fold: Index = 0,
    balanced: bool = False,
) -> Data:
    pool, test = read(locate(root, mirror))
    parts = splitting.train_and_val(pool[1], val_fraction, folds, fold)
    return on_device(pool, parts, test, CLASSES, ShiftAndFlip(2) if augment else None, balanced)


def sample(
    root: str | None = None,
    augment: bool = False,
    folds: Count | None = None,
    fold: Index = 0,
    balanced: bool = False,
) -> Data:
    if root and not all(Path(root, name).exists() for name in ARCHIVES):
        raise Refused(
            f"data=sample finds no Fashion-MNIST archives in {root}. "
            "For images of your own, add data=image_folder."
        )
    pool, test = read(Path(root) if root else SAMPLE)
    positions = np.arange(len(pool[1]))
    parts = positions[:-SAMPLE_VAL], positions[-SAMPLE_VAL:]
    if folds or fold:
        parts = splitting.train_and_val(pool[1], 0, folds, fold)
    return on_device(pool, parts, test, CLASSES, ShiftAndFlip(2) if augment else None, balanced)


def locate(root: str | None, mirror: str = MIRROR) -> Path:
    """The folder with the four archives, which are downloaded if they are missing."""
    usual = DEBIAN if DEBIAN.exists() else cache_folder("fashion_mnist")
    folder = Path(root or usual)
    if (folder / "FashionMNIST" / "raw").is_dir():  # where torchvision puts them
        folder = folder / "FashionMNIST" / "raw"
    if not all((folder / name).exists() for name in ARCHIVES):
        _download(folder, mirror)
    return folder


def read(folder: Path) -> tuple[Labelled, Labelled]:
    """The training and the test set."""
    images, labels, test_images, test_labels = (_read_idx(folder / name) for name in ARCHIVES)
    return (images[:, None], labels), (test_images[:, None], test_labels)


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError):
        raise Refused(f"{path} is damaged. Delete it, and it will be downloaded again.") from None


def _download(folder: Path, mirror: str) -> None:
    try:
        with files.one_at_a_time(folder):
            for name in ARCHIVES:
                if not (folder / name).exists():
                    say(f"Downloading {name} to {folder}")
                    with files.replacing(folder / name) as new:
                        torch.hub.download_url_to_file(f"{mirror}/{name}", str(new), progress=False)
                        _verify(new, name, mirror)
    except OSError as error:
        raise RunFailed(
            f"Fashion-MNIST could not be downloaded from {mirror} to {folder}: {error}\n"
            "Put its four archives in data.root, or set data.mirror."
        ) from error


def _verify(path: Path, name: str, mirror: str) -> None:
    try:
        content = _read_idx(path)
    except Refused:
        raise OSError(f"{name} arrived cut short, or is no archive") from None
    if hashlib.sha256(content.data).hexdigest()[:32] == CHECKSUMS[name]:
        return
    if mirror == MIRROR or len(content) in (60_000, 10_000):
        raise OSError(f"{name} has another checksum than the official file")
    warn(f"{name} from {mirror} is not the official file: it has {len(content):,} samples.")
