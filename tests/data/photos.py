"""Folders of noise with arbitrary labels. Every image is different, and none can be predicted."""

from pathlib import Path

import numpy as np
from PIL import Image

from instep import evaluate, fit, load_config, load_run

SETTINGS = [
    *("data=image_folder", "data.size=8", "data.num_workers=0", "data.batch_size=8", "model=mlp"),
    *("schedule=constant", "trainer.max_steps=6", "trainer.val_every=3", "trainer.device=cpu"),
    "logger=none",
]


def make(root, each=30, seed=0, first=0):
    dice = np.random.default_rng(seed)
    for name in ("ant", "bee"):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + each):
            pixels = dice.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{number}.bmp"))
    return Path(root)


def table(root, name="labels.csv", change=lambda rows: rows, header="path,label"):
    files = sorted(Path(root).glob("*/*.bmp"))
    rows = [f"{file.parent.name}/{file.name},{file.parent.name}" for file in files]
    Path(root, name).write_text("\n".join([header, *change(rows)]))


def learn(*overrides, root="photos", folder="run"):
    return fit(load_config([*SETTINGS, f"data.root={root}", f"run_dir={folder}", *overrides]))


def scored(*overrides, run="run"):
    """The files that an evaluation predicts."""
    return [row["path"] for row in evaluate(load_run(run), overrides).predictions]
