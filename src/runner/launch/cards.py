"""Says why the installed torch cannot use this machine's GPUs, and which build can."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress

OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
OLDEST_FOR_CUDA_13, FIRST_THAT_NEEDS_IT = 75, 100  # compute capabilities: Turing and Blackwell


def why_no_cuda(cuda: str | None, version: str) -> str:
    """`cuda` and `version` are those of the installed torch."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        query = [
            "nvidia-smi",
            "--query-gpu=name,compute_cap,driver_version",
            "--format=csv,noheader",
        ]
        first_card = subprocess.check_output(query, text=True, timeout=20).partition("\n")[0]
        name, capability, driver = first_card.split(", ")
        major = int(driver.partition(".")[0])
        install = _install_line(int(capability.replace(".", "")), major, version)
        if major < min(OLDEST_DRIVER.values()):
            return f"The driver of the {name}, {driver}, is too old for any build. It needs 525."
        if cuda is None:
            return f"This torch is built without CUDA. For the {name}: {install}"
        if major < (needed := OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)):
            return (
                f"This torch is built for CUDA {cuda}, which needs driver {needed} or later, but "
                f"the {name} has {driver}. Install a build that fits: {install}"
            )
    return "Check nvidia-smi and the torch build."


def why_no_kernels(name: str, capability: int, built_for: Sequence[str], version: str) -> str:
    """Nothing, if torch can run on the card. `built_for` is `torch.cuda.get_arch_list()`."""
    codes = [code.rstrip("af").partition("_")[::2] for code in built_for]
    known = [(kind, int(number)) for kind, number in codes if kind in ("sm", "compute")]
    # Machine code runs on later cards of its own generation, and PTX ("compute") on all later ones.
    fits = (n <= capability and (k == "compute" or n // 10 == capability // 10) for k, n in known)
    if not known or any(fits):
        return ""
    return (
        f"This torch has no kernels for the {name} (sm_{capability}), only for "
        f"{', '.join(built_for)}. Install a build that has: "
        f"{_install_line(capability, OLDEST_DRIVER[13], version)}"
    )


def _install_line(capability: int, driver: int, version: str) -> str:
    build = "cu126"
    if capability >= OLDEST_FOR_CUDA_13 and driver >= OLDEST_DRIVER[13]:
        build = "cu130"
    elif capability >= FIRST_THAT_NEEDS_IT:
        return f"there is none for this card below driver {OLDEST_DRIVER[13]}."
    packages = f"torch=={version.partition('+')[0]} torchvision"
    return f"\n  pip install uv && uv pip install --reinstall --torch-backend={build} {packages}"
