"""Works out from the heartbeats which ranks hold up a stalled job, and says so."""

from contextlib import suppress
from pathlib import Path

from ...utils.errors import RunFailed
from .heartbeat import Status


def hang_report(statuses: list[Status], headline: str, frozen_after: float) -> RunFailed:
    ranks = range(len(statuses))
    frozen = [rank for rank in ranks if statuses[rank]["silence"] >= frozen_after]
    statuses = _brought_up_to_date(statuses, frozen)
    slow = [rank for rank in ranks if statuses[rank]["slow_work"]]
    least = min(map(_progress, statuses))
    late = frozen or slow or [rank for rank in ranks if _progress(statuses[rank]) == least]
    waiting = [rank for rank in ranks if rank not in late]

    lines = [headline]
    for rank in late[:3]:
        status = statuses[rank]
        verb = (
            "did not arrive"
            if waiting
            else "is stuck" + ", like every other rank," * (len(late) > 1)
        )
        work = status["setting_up"] or status["slow_work"]
        when = f"while {work}" if work else f"at step {status['step']}"
        stack = _dumped_stack(status) if rank in frozen else status.get("frames")
        where = f" Its stack:\n{stack}" if stack else " It is frozen, and gives no stack."
        lines.append(f"Rank {rank} on {status['host']} {verb} {when}.{where}".rstrip())
    if late[3:]:
        lines.append(f"The same goes for ranks {late[3:]}.")
    if waiting:
        status = statuses[waiting[0]]
        frames = status.get("frames", "").rstrip()
        lines += [f"Rank {waiting[0]} on {status['host']} waits here:", frames]
        if not frozen and status["entered"][0] > least[0]:
            lines.append("That is the task's own collective: every rank must call it, every time.")
    if any(status["setting_up"] for status in statuses):
        lines.append(NETWORK_ADVICE)
    details = [f"Rank {rank}:\n{statuses[rank].get('stack', '')}" for rank in ranks]
    return RunFailed("\n".join(lines), "\n".join(details))


NETWORK_ADVICE = (
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME must name an interface that reaches all nodes; "
    "`ip addr` lists them. For NCCL, NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 or "
    "NCCL_IB_DISABLE=1 may help."
)


def _brought_up_to_date(statuses: list[Status], frozen: list[int]) -> list[Status]:
    """A rank may take many steps after its last heartbeat. It froze where the others wait."""
    living = (status for rank, status in enumerate(statuses) if rank not in frozen)
    now = min(living, key=lambda status: status["step"])
    statuses = list(statuses)
    for rank in frozen:
        last = statuses[rank]
        statuses[rank] = last | {
            "step": now["step"],
            "setting_up": now["setting_up"],
            "slow_work": last["slow_work"] if last["step"] == now["step"] else "",
        }
    return statuses


def _progress(status: Status) -> tuple[int, ...]:
    """Whoever has entered fewer collectives is the one that the others wait for."""
    task, decisions, gradients = status["entered"]
    return task, status["step"], decisions, gradients


def _dumped_stack(status: Status) -> str:
    """faulthandler writes the main thread last, with the innermost frame first."""
    with suppress(OSError, TypeError):
        frames = Path(status["dump"]).read_text().rpartition("first):\n")[2].splitlines()
        return "\n".join(reversed(frames[:6]))
    return ""
