"""Times our loop beside Lightning, Accelerate and bare loops. Needs the extra `benchmark`."""

import argparse
import gc
import importlib.util
import os
import platform
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from benchmarks import cases, results, work

from instep.data.fashion_mnist import locate

PHOTOS = 2000


def measure(case: cases.Case, repeats: int) -> results.Measured:
    if case.measure_all is not None:
        return results.Measured(case, case.measure_all(repeats))
    figures: dict[str, list] = {name: [] for name in case.contenders}
    for _ in range(repeats):  # interleaved, so that a slow minute hits everyone alike
        for name, contender in case.contenders.items():
            gc.collect()
            figures[name].append(contender())
    return results.Measured(case, figures)


def heading(repeats: int) -> str:
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("torch", "lightning", "accelerate")
    )
    return f"{gpu}{os.cpu_count()} {platform.machine()} cores; {versions}. Medians of {repeats}.\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="cases, or `cpu` or `gpu`; by default all that can run"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--fashion-mnist", help="as data.root of data=fashion_mnist")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    arguments = parser.parse_args()
    if not all(map(importlib.util.find_spec, ("lightning", "accelerate"))):
        parser.error("the peers are missing: pip install '.[benchmark]'")

    with tempfile.TemporaryDirectory() as photos:
        groups = {"cpu": cases.cpu_cases(Path(photos))}
        groups |= {"gpu": cases.gpu_cases()} if torch.cuda.is_available() else {}
        known = {name: case for group in groups.values() for name, case in group.items()}
        names = [name for asked in arguments.names or groups for name in groups.get(asked, [asked])]
        if unknown := set(names) - set(known):
            parser.error(f"{', '.join(unknown)} cannot run here. These can: {', '.join(known)}")
        os.environ["FASHION_MNIST"] = str(locate(arguments.fashion_mnist).resolve())
        if "folder" in names:
            work.write_photos(Path(photos), PHOTOS)
        torch.set_num_threads(1)
        arguments.out.mkdir(parents=True, exist_ok=True)
        measured, parts = [], [heading(arguments.repeats)]
        print(parts[0])
        for name in names:
            measured.append(measure(known[name], arguments.repeats))
            parts.append(measured[-1].table())
            print(parts[-1], flush=True)
            (arguments.out / "results.md").write_text("\n".join(parts))
    results.chart(measured, arguments.out / "results.png")
    print(f"results.md and results.png are in {arguments.out}")
    return int(any(each.unlike_losses() for each in measured))


if __name__ == "__main__":
    sys.exit(main())
