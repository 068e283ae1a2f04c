"""A private SLURM with two nodes on this machine, to rehearse a job before it is queued.

    python scripts/local_slurm.py            opens a shell that talks to the cluster
    python scripts/local_slurm.py COMMAND    runs one command instead

It needs Debian's slurm-wlm and munge. The cluster ends with the shell or the command. Each node
has 8 made-up GPUs, so jobs need trainer.device=cpu. The partition `urgent` preempts `main`.
"""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
CORES = "Sockets=2 CoresPerSocket=32 ThreadsPerCore=2"
NODE = f"NodeHostname={{host}} NodeAddr=127.0.0.1 {CORES} RealMemory=1000000 Gres=gpu:a100:8"
CONFIG = f"""\
ClusterName=rehearsal
SlurmctldHost={{host}}(127.0.0.1)
SlurmctldPort={{ports[0]}}
SlurmUser={{user}}
SlurmdUser={{user}}
AuthType=auth/munge
# A requeued job waits for its old credential to expire: two minutes, by default.
AuthInfo=socket={{folder}}/munge.sock,cred_expire=5
StateSaveLocation={{folder}}
SlurmdSpoolDir={{folder}}/spool-%n
SlurmctldPidFile={{folder}}/slurmctld.pid
SlurmdPidFile={{folder}}/slurmd-%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n1 Port={{ports[1]}} {NODE}
NodeName=n2 Port={{ports[2]}} {NODE}
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=OFF
"""


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if shutil.which(name, path=PATH) is None]


@contextmanager
def cluster() -> Iterator[dict[str, str]]:
    """Starts the cluster, and yields the variables that lead SLURM's commands to it."""
    with ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp"))
        folder = Path(name)
        _configure(folder)
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        environment = os.environ | variables | {"PATH": PATH}
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def ask(*command: str) -> str:
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        def start(*command: str) -> None:
            # In a session of its own, so that Ctrl-C in the shell leaves it alone.
            daemon = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def wait_for(condition: Callable[[], bool], what: str) -> None:
            deadline = time.monotonic() + 60
            while not condition():
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"No {what} after a minute:\n{Path(log.name).read_text()[-2000:]}"
                    )
                time.sleep(0.1)

        ask("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, "munge socket")
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        wait_for(
            lambda: ask("sinfo", "-hN", "-pmain", "-o%t").split() == ["idle"] * 2, "idle nodes"
        )
        try:
            yield variables
        finally:
            ask("scancel", "--me")
            wait_for(lambda: not ask("squeue", "--noheader"), "empty queue")


def _configure(folder: Path) -> None:
    folder.chmod(0o755)
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [server.getsockname()[1] for server in servers]
    host = socket.gethostname().partition(".")[0]
    config = CONFIG.format(folder=folder, ports=ports, host=host, user=getpass.getuser())
    (folder / "slurm.conf").write_text(config)
    for number in range(8):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/gpu[0-7]\n")


def main() -> int | str:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if missing := missing_programs():
        return f"{', '.join(missing)} not found. Install them: apt-get install slurm-wlm munge"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with cluster() as variables:
        if not sys.argv[1:]:
            print("The cluster is up, and ends with this shell. Try:")
            print("  sbatch --gpus-per-node=2 slurm/multinode.sh trainer.device=cpu")
        command = sys.argv[1:] or [os.environ.get("SHELL", "bash")]
        return subprocess.call(command, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
