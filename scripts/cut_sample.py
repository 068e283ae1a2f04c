"""Cuts the sample in src/data/sample from Fashion-MNIST: `python scripts/cut_sample.py FOLDER`."""

import argparse
import gzip
from pathlib import Path

SIZES = {"train": 3503, "t10k": 797}
KINDS = {"images-idx3": (16, 28 * 28), "labels-idx1": (8, 1)}  # bytes of the header, and of an item
SAMPLE = Path(__file__).parents[1] / "src" / "data" / "sample"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with the four archives")
    parser.add_argument("--out", type=Path, default=SAMPLE)
    arguments = parser.parse_args()
    for part, size in SIZES.items():
        for kind, (header, item) in KINDS.items():
            name = f"{part}-{kind}-ubyte.gz"
            whole = gzip.decompress((arguments.source / name).read_bytes())
            first = whole[:4] + size.to_bytes(4) + whole[8 : header + size * item]
            (arguments.out / name).write_bytes(gzip.compress(first, mtime=0))


if __name__ == "__main__":
    main()
