"""Averages the weights of checkpoints into one, which eval.py and init_from open."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

if "instep" not in sys.modules:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "src" / "bootstrap.py"))["adopt"]()

from instep.engine import weights
from instep.utils import checkpoint_file, files
from instep.utils.errors import Refused, first_few
from instep.utils.run_folder import OWN_CHECKPOINT, SHARDS, find_checkpoint


def average(paths: list[Path]) -> dict[str, Any]:
    """Whole numbers, the config and the record of the data are those of the last checkpoint."""
    *others, last = (checkpoint_file.read(path) for path in paths)
    tensors = weights.by_name(last)
    for path, other in zip(paths, others, strict=False):
        if problems := weights.misfits(tensors, weights.by_name(other)):
            raise Refused(f"{path} does not fit {paths[-1]}:{first_few(list(problems.values()))}")
        if other.get("left_out") != last.get("left_out"):
            raise Refused(f"{path} and {paths[-1]} were trained on other frozen weights.")
        if other["data"]["info"].get("classes") != last["data"]["info"].get("classes"):
            raise Refused(f"{path} and {paths[-1]} have other classes.")
        if _splits(other) != _splits(last):
            print(f"{path} had other splits than {paths[-1]}, whose scores may so be too good.")

    every, means = [weights.by_name(each) for each in (*others, last)], {}
    for name, value in tensors.items():
        means[name] = value.clone() if isinstance(value, torch.Tensor) else value
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            wide = torch.promote_types(value.dtype, torch.float64)
            means[name] = (sum(each[name].to(wide) for each in every) / len(every)).to(value.dtype)
    rest = {key: value for key, value in last.items() if key not in (SHARDS, "format")}
    # No optimizer's state belongs to these weights, so they cannot be resumed.
    return rest | weights.split(means) | {"phases": [], "training_weights": {}, "averaged": True}


def _splits(saved: dict[str, Any]) -> list[bytes | None]:
    sources = (saved["data"].get("samples") or {}).get("sources", ())
    cuts = (cut for source in sources for cut in source["splits"].values())
    return [None if cut is None else cut.tobytes() for cut in cuts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="checkpoints, or runs for their best ones")
    parser.add_argument("--out", type=Path, required=True, help="a new .pt file")
    arguments = parser.parse_args()
    out = arguments.out
    try:
        if out.exists() or (
            out.parent.name == "checkpoints" and OWN_CHECKPOINT.fullmatch(out.name)
        ):
            raise Refused(f"{out} exists, or is a name that a run uses. Choose another --out.")
        averaged = average([find_checkpoint(each) for each in arguments.files])
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as new:
            checkpoint_file.write(new, averaged)
    except (Refused, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    print(f"The mean of {len(arguments.files)} checkpoints is in {out}")


if __name__ == "__main__":
    main()
