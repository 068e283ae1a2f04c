"""The machines that trials may run on, and which of their GPUs or cores each trial gets."""

import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runner.config import Config
from ...utils import host
from ...utils.errors import Refused

# In an allocation, these describe another step, or would make a trial take itself for a rank.
_OF_A_STEP = re.compile(r"SLURM_(CPU|GPU|MEM|NPROCS|NTASKS|PTY|STEP|TRES)|MASTER_(ADDR|PORT)")
_DESCRIBE_NODE = "echo node $SLURMD_NODENAME $SLURM_CPUS_ON_NODE ${SLURM_GPUS_ON_NODE:-0}"


@dataclass(eq=False)
class Node:
    name: str | None  # SLURM's; None for this machine
    cores: int
    gpus: int = 0
    load: Counter[tuple[str, int]] = field(default_factory=Counter)  # trials on each GPU or core


@dataclass(frozen=True)
class Need:
    kind: str  # "gpus" or "cores"
    count: int


@dataclass(frozen=True)
class Seat:
    """Where one trial runs."""

    node: Node
    kind: str
    numbers: Sequence[int]

    @property
    def gpus(self) -> Sequence[int] | None:
        return self.numbers if self.kind == "gpus" else None

    def loads(self) -> list[int]:
        return [self.node.load[self.kind, number] for number in self.numbers]

    def take(self) -> None:
        self.node.load.update((self.kind, number) for number in self.numbers)

    def leave(self) -> None:
        self.node.load.subtract((self.kind, number) for number in self.numbers)


def need_of(config: Config, threads: int, has_gpus: bool) -> Need:
    ranks = config["trainer"]["gpus"]
    if has_gpus and config["trainer"]["device"] != "cpu":
        return Need("gpus", ranks)
    return Need("cores", ranks * (threads + config["data"]["num_workers"]))


def free_seat(nodes: Sequence[Node], need: Need, may_share: bool) -> Seat | None:
    """The least busy GPUs or cores of any node. None if the trial has to wait."""
    seats = []
    for node in nodes:
        units = range(node.gpus if need.kind == "gpus" else node.cores)
        idlest = sorted(units, key=lambda number: node.load[need.kind, number])[: need.count]
        if need.kind == "cores" or len(idlest) == need.count:
            seats.append(Seat(node, need.kind, sorted(idlest)))
    if not seats:
        raise Refused(f"trainer.gpus={need.count}, but no node of this sweep has so many GPUs.")
    seat = min(seats, key=lambda each: (max(each.loads()), each.node.load.total()))
    # NCCL may deadlock when the ranks of two runs wait for one another on the same GPUs.
    can_share = may_share and (need.kind == "cores" or need.count == 1)
    return seat if can_share or not any(seat.loads()) else None


def uses_srun(parallel: int | str) -> bool:
    """Whether this command is in a SLURM allocation that reaches beyond this machine."""
    env = os.environ
    is_all_here = env.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in env
    in_allocation = "SLURM_JOB_ID" in env and shutil.which("srun") is not None
    return parallel != 1 and in_allocation and not is_all_here


def this_machine() -> Node:
    return Node(None, host.usable_cores())


def of_allocation() -> list[Node]:
    count = os.environ["SLURM_JOB_NUM_NODES"]
    command = [*srun(count), "sh", "-c", _DESCRIBE_NODE]
    asked = subprocess.run(
        command, env=outside_of_steps(), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    found = sorted(re.findall(r"(?m)^node (\S+) (\d+) (\d+)$", asked.stdout))
    if not found:
        raise Refused(f"srun cannot reach the nodes of this allocation:\n{asked.stderr.strip()}")
    return [Node(name, int(cores), int(gpus)) for name, cores, gpus in found]


def srun(nodes: str = "1") -> list[str]:
    """Starts one task on each of so many nodes, with all that the job has there."""
    shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    return ["srun", *shape, "--whole", "--overlap", "--cpu-bind=none", "--export=ALL", "--quiet"]


def outside_of_steps() -> dict[str, str]:
    """The variables for that srun."""
    env = os.environ
    kept = {name: value for name, value in env.items() if not _OF_A_STEP.match(name)}
    asked = re.search(r"gres[/:]gpu[^,]*", env.get("SLURM_TRES_PER_TASK", ""))  # a newer SLURM's
    if wish := (asked[0] if asked else env.get("SLURM_GPUS_PER_TASK")):
        per_task = int(re.split("[:=]", wish)[-1])  # our one task needs the GPUs of all
        tasks = min(int(n.partition("(")[0]) for n in env["SLURM_TASKS_PER_NODE"].split(","))
        kept["SLURM_GPUS_PER_NODE"] = str(per_task * tasks)
    elif "SLURM_GPUS_PER_NODE" in env:
        kept["SLURM_GPUS_PER_NODE"] = env["SLURM_GPUS_PER_NODE"]
    return kept
