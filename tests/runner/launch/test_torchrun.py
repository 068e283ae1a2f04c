import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests import ROOT
from tests.helpers import (
    LOCAL,
    TINY,
    TORCHRUN,
    TRAIN,
    assert_same_run,
    behind_a_mount,
    checkpoint,
    fit_tiny,
    free_port,
    summary,
)

pytestmark = pytest.mark.thorough

SCRIPT = ROOT / "scripts" / "torchrun.sh"


@pytest.mark.lengthy
def test_a_restarted_job_continues_its_one_folder_to_the_bits_of_a_local_run(start, unbroken):
    fault = {"what": "raise", "rank": 1, "step": 25, "once": True}
    job = start(SCRIPT, *TINY, "trainer.gpus=2", fault=fault, env={"MAX_RESTARTS": "1"}).ends()
    (folder,) = Path("runs").iterdir()
    assert (
        job.output.count("ValueError: the task's own mistake") == 1
        and "Resuming at step 21" in job.output
    )
    assert_same_run(folder, unbroken(2))


def test_a_signal_to_torchrun_reaches_the_ranks_but_not_their_workers(start):
    settings = ["trainer.gpus=2", "data.num_workers=1", "run_dir=run"]
    job = start(SCRIPT, *TINY, *settings, fault={"what": "dawdle", "step": 15})
    job.wait_for_note("dawdling", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.ends(None, within=20)
    assert summary("run")["status"] == "interrupted"
    assert checkpoint("run")["step"] == max(note["step"] for note in job.notes("seen"))


def test_ranks_do_not_outlive_a_killed_torchrun(start):
    job = start(SCRIPT, *TINY, "trainer.gpus=2", fault={"what": "sleep", "step": 3})
    job.wait_for_note("fault", 2)
    job.process.kill()
    job.ends(-signal.SIGKILL)


def test_a_count_that_contradicts_the_job_is_refused_with_both_numbers(start):
    job = start(*TORCHRUN, *LOCAL, "--nproc-per-node=2", TRAIN[1], *TINY, "trainer.gpus=3").ends(1)
    assert job.output.count("trainer.gpus=3, but this job was started with 2 ranks") == 1
    assert not Path("runs").exists()


@pytest.fixture
def hosts():
    """Two network namespaces joined by a cable."""
    names = [f"test{uuid.uuid4().hex[:6]}{node}" for node in (0, 1)]

    def ip(words):
        return subprocess.run(f"ip {words}", shell=True, capture_output=True).returncode == 0

    try:
        made = all(ip(f"netns add {name}") for name in names)
        made = made and ip(
            f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"
        )
        for node, name in enumerate(names):
            for words in (
                f"addr add 10.77.0.{node + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                made = made and ip(f"-n {name} {words}")
        if not made:
            pytest.skip("needs `ip` and the right to make network namespaces")
        yield [["ip", "netns", "exec", name] for name in names], "10.77.0.1"
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.lengthy
def test_two_nodes_with_two_torchruns_give_the_bits_of_one_node(start, hosts, unbroken):
    entries, address = hosts
    rendezvous = {
        "NNODES": "2",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(free_port()),
        "NPROC_PER_NODE": "1",
    }
    nodes = [
        start(*entries[n], SCRIPT, *TINY, env=rendezvous | {"NODE_RANK": str(n)}) for n in (0, 1)
    ]
    for node in nodes:
        node.ends()
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))


def two_launchers(start, hosts, *overrides, **options):
    entries, address = hosts
    rendezvous = [
        "launcher=torchrun",
        f"launcher.address={address}",
        f"launcher.port={free_port()}",
        "trainer.nodes=2",
    ]
    return [
        start(
            *entries[n],
            *TRAIN,
            *TINY,
            *rendezvous,
            f"launcher.node_rank={n}",
            *overrides,
            **options,
        )
        for n in (0, 1)
    ]


@pytest.mark.lengthy
def test_launcher_torchrun_joins_nodes_and_the_survivor_ends_when_one_dies(start, hosts):
    first, second = two_launchers(
        start, hosts, "trainer.gpus=2", fault={"what": "dawdle", "step": 15}
    )
    second.wait_for_note("dawdling", 2)
    second.kill()
    first.ends(1, within=15)
    (folder,) = Path("runs").iterdir()
    assert (summary(folder)["status"], summary(folder)["world_size"]) == ("failed", 4)
    assert "lost its connection" in first.output and "Traceback" not in first.output


@pytest.mark.parametrize("interfaces", [("wire", "nothing0"), ("lo", "lo")])
@pytest.mark.lengthy
def test_a_wrong_network_interface_ends_both_nodes(start, hosts, interfaces):
    entries, address = hosts
    wrong = [[*entries[n], "env", f"GLOO_SOCKET_IFNAME={interfaces[n]}"] for n in (0, 1)]
    for node in two_launchers(start, (wrong, address), "trainer.timeout=2s"):
        assert "GLOO_SOCKET_IFNAME and NCCL" in node.ends(1, within=90).output
        assert "Traceback" not in node.output


def test_a_node_that_sees_an_older_checkpoint_does_not_resume_from_it(start):
    fit_tiny("run", "trainer.max_steps=14")
    stale = behind_a_mount("mount --bind run/checkpoints/previous.pt run/checkpoints/last.pt")
    nodes = two_launchers(start, ([[], stale], "127.0.0.1"), "run_dir=run", "trainer.timeout=3s")
    for node in nodes:
        assert "Ranks [1] do not see the same" in node.ends(1).output and not node.notes("seen")


@pytest.mark.lengthy
def test_a_folder_that_one_node_cannot_see_is_reported_at_start_up(start):
    Path("disk").mkdir()
    hide = behind_a_mount("mount -t tmpfs none disk")
    nodes = two_launchers(
        start, ([[], hide], "127.0.0.1"), "run_dir=disk/run", "trainer.timeout=2s"
    )
    for node in nodes:
        assert "Ranks [1] on" in node.ends(2).output and "cannot see" in node.output
    assert not list(Path("disk").iterdir()) and not nodes[0].notes("seen")


@pytest.mark.lengthy
def test_the_cluster_check_says_who_could_not_meet(start):
    def rank(number, port):
        rank_info = {
            "RANK": str(number),
            "WORLD_SIZE": "3",
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
        }
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return start(
            sys.executable,
            TRAIN[1],
            "logger=none",
            "trainer.timeout=1s",
            "trainer.device=cpu",
            env=rank_info | rendezvous,
        )

    port, wrong = free_port(), free_port()
    first, second, lost = rank(0, port), rank(1, port), rank(2, wrong)
    for met in (first, second):
        assert "Ranks [2] of 3 did not arrive" in met.ends(1).output
    assert f"cannot reach rank 0 at 127.0.0.1:{wrong}" in lost.ends(1).output
