"""Works out who holds up a stalled job, from the ranks' heartbeats."""

from contextlib import suppress
from pathlib import Path

from ...utils.errors import RunFailed
from .heartbeat import Status


def report(statuses: list[Status], timeout: float) -> RunFailed:
    ranks = range(len(statuses))
    frozen = [rank for rank in ranks if statuses[rank]["silence"] >= timeout]
    least = min(map(_progress, statuses))
    late = frozen or [rank for rank in ranks if _progress(statuses[rank]) == least]
    waiting = [rank for rank in ranks if rank not in late]

    lines = [f"The ranks waited longer than trainer.timeout ({timeout:g}s)."]
    for rank in late[:3]:
        status = statuses[rank]
        step = status["step"]
        if rank in frozen:  # its last status is older than the stall
            step = min(statuses[other]["step"] for other in waiting)
        verb = "did not arrive" if waiting else "is stuck, like every other rank,"
        stack = _dumped_stack(status) if rank in frozen else status["frames"]
        where = f" Its stack:\n{stack}" if stack else " It is frozen, and gives no stack."
        lines.append(f"Rank {rank} on {status['host']} {verb} at step {step}.{where}".rstrip())
    if late[3:]:
        lines.append(f"The same goes for ranks {late[3:]}.")
    if waiting:
        status = statuses[waiting[0]]
        lines += [f"Rank {waiting[0]} on {status['host']} waits here:", status["frames"].rstrip()]
        if not frozen and status["entered"][0] > least[0]:
            lines.append("That is the task's own collective: every rank must call it, every time.")
    details = [f"Rank {rank}:\n{statuses[rank].get('stack', '')}" for rank in ranks]
    return RunFailed("\n".join(lines), "\n".join(details))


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
