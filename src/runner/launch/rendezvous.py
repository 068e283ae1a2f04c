"""How the ranks find one another, and what they say when they cannot."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from ...utils.errors import Refused, RunFailed, first_line
from .rank_info import RankInfo

SHORTEST_WAIT = 20.0  # seconds; ranks finish importing torch at different times


@dataclass(frozen=True)
class Rendezvous:
    for_groups: Store
    for_watchdog: Store  # a connection of its own: a blocked call would block it too


def rendezvous(rank_info: RankInfo, timeout: float) -> Rendezvous:
    address, port = _endpoint(rank_info)
    timeout = max(timeout, SHORTEST_WAIT)
    hosts = rank_info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def connect(server: bool = False) -> TCPStore:
        wait = timedelta(seconds=timeout)
        return TCPStore(
            address, port, None, server, wait, wait_for_workers=False, multi_tenant=True
        )

    if not hosts and not _until(lambda: _answers(address, port), timeout):
        raise RunFailed(
            f"Rank {rank_info.rank} on {socket.gethostname()} cannot reach rank 0 at "
            f"{address}:{port} after {timeout:g}s. Check the address, that rank 0 has started, "
            "and any firewall. The address is MASTER_ADDR, if that is exported."
        )
    try:
        store = connect(hosts)
    except RuntimeError as error:
        problem = f"Port {port} cannot be used ({first_line(error)})."
        raise RunFailed(f"{problem} Export another MASTER_PORT.") from None
    reached = socket.gethostbyname(address) if ":" not in address else address
    if rank_info.rank == 0:
        welcome = _welcome_all(store, rank_info.world_size, reached, timeout)
    else:
        welcome = _say_hello(store, rank_info.rank, reached, timeout)
    if interface := _interface_towards(welcome["address"] if rank_info.nodes > 1 else "127.0.0.1"):
        # Left alone, gloo goes by the host's name, which often means loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return Rendezvous(*(PrefixStore(welcome["round"], each) for each in (store, connect())))


def _endpoint(rank_info: RankInfo) -> tuple[str, int]:
    """Rank 0's address and port."""
    env = os.environ
    address, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    # People export a loopback address in their .bashrc, for runs on one machine.
    is_loopback = rank_info.nodes > 1 and re.match(r"localhost$|127\.", address or "")
    if rank_info.by_srun and (not address or is_loopback):
        address = _address_of_first_node() or address
        if not address:
            raise Refused("scontrol cannot name the first node. Export its address as MASTER_ADDR.")
    if rank_info.by_srun and not port:
        # Below the ports that Linux hands out, and another one for each step.
        port = str(20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 12000)
    return str(address), int(port or 29500)


def _address_of_first_node() -> str | None:
    """A node's name may not resolve, so SLURM is asked first. With PrivateData, it will not say."""
    name = None
    with suppress(OSError, subprocess.CalledProcessError):
        name = _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        if found := re.search(r"NodeAddr=(\S+)", _scontrol("show", "node", name)):
            return found[1]
    return name


def _scontrol(*arguments: str) -> str:
    return subprocess.check_output(["scontrol", *arguments], text=True, stderr=subprocess.DEVNULL)


# A store outlives a restart by torchrun, and still holds the last attempt's keys. So every rank
# says hello with a fresh word, and rank 0 answers each word with the name of a fresh round.


def _say_hello(store: Store, rank: int, reached: str, timeout: float) -> dict[str, str]:
    word = uuid.uuid4().hex
    store.set(f"hello/{rank}", json.dumps([word, reached]))
    if not _until(lambda: store.check([f"welcome/{word}"]), timeout):
        raise RunFailed(
            f"Rank 0 did not arrive at start-up within {timeout:g}s. See its node's log."
        )
    name = store.get(f"welcome/{word}").decode()
    store.set(f"{name}/here/{rank}", "")
    _until(lambda: store.check([f"{name}/result"]), 2 * timeout)
    result = json.loads(store.get(f"{name}/result"))
    if "error" in result:
        raise RunFailed(result["error"])
    return result


def _welcome_all(store: Store, world_size: int, reached: str, timeout: float) -> dict[str, str]:
    name, missing, addresses = uuid.uuid4().hex, set(range(1, world_size)), [reached]

    def all_here() -> bool:
        for rank in [rank for rank in missing if store.check([f"hello/{rank}"])]:
            here = store.check([f"{name}/here/{rank}"])
            word, address = json.loads(store.get(f"hello/{rank}"))
            store.set(f"welcome/{word}", name)
            if here:
                missing.remove(rank)
                addresses.append(address)
        return not missing

    if not _until(all_here, timeout):
        error = (
            f"Ranks {sorted(missing)} of {world_size} did not arrive at start-up within "
            f"{timeout:g}s. Check that every node was started, with the same address and port."
        )
        store.set(f"{name}/result", json.dumps({"error": error}))
        time.sleep(0.5)  # the store may live in this process
        raise RunFailed(error)
    # Rank 0 may know itself as loopback; the other nodes know better.
    address = min(addresses, key=lambda each: ipaddress.ip_address(each).is_loopback)
    result = {"round": name, "address": address}
    store.set(f"{name}/result", json.dumps(result))
    return result


def _until(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _answers(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=2):
        return True
    time.sleep(0.2)
    return False


def _interface_towards(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # picks a route, and sends nothing
        own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses):
                return name
    return None
