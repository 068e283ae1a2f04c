"""What a reader of the table should know: runs that are missing, unfinished or unlike the rest."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ....runner.config import PLAN_KEYS
from ....utils.errors import first_few
from ..trials import REPEATS
from .grouping import Setting
from .runs import Stored, checksums

FEW = 5  # names in a list


def about_runs(
    settings: Sequence[Setting], metrics: Sequence[str], unstarted: list[str], doubles: list[Stored]
) -> Iterator[str]:
    runs = [run for each in settings for run in each.runs.values()]
    repeats = dict.fromkeys(run.repeat for run in runs)
    missing = [f"{s.name} {_named(r)}" for s in settings for r in repeats if r not in s.runs]
    if missing:
        yield f"Missing ({len(missing)}):{first_few(missing, FEW)}"
    if len(unstarted) > len(missing):
        yield f"Planned, but not started ({len(unstarted)}):{first_few(unstarted, FEW)}"
    if unfinished := [f"{run.name}: {run.status}" for run in runs if not run.is_done]:
        yield f"Unfinished, and left out ({len(unfinished)}):{first_few(unfinished, FEW)}"
    for metric in metrics:
        if lacking := [r.name for r in runs if r.is_done and r.scores.get(metric) is None]:
            yield f"Without a finite {metric}, and left out:{first_few(lacking, FEW)}"
    if doubles:
        names = first_few([run.name for run in doubles], FEW)
        yield f"Left out, since another run has the same setting, seed and fold:{names}"


def _named(repeat: tuple) -> str:
    return " ".join(f"{k}={v}" for k, v in zip(REPEATS, repeat, strict=True) if v or k == "seed")


def about_likeness(settings: Sequence[Setting]) -> Iterator[str]:
    """Of the runs that count in the table."""
    runs = [run for each in settings for run in each.done]
    if difference := _different_code(runs):
        yield f"The runs were made by different code. {difference}"
    launches = [(run, launch) for run in runs for launch in run.launches]
    for name in ("torch", "python"):
        versions = ((run, launch["versions"].get(name)) for run, launch in launches)
        if unlike := _unlike(versions):
            yield f"The runs had different versions of {name}:{unlike}"
    for key in ("trainer.gpus", "trainer.nodes"):
        unlike = _unlike((run, run.settings.get(key)) for run in runs)
        if unlike and key not in settings[0].labels:
            yield f"The runs differ in {key}:{unlike}"
    yield from _different_data(runs)


def _different_code(runs: Sequence[Stored]) -> str:
    """A file that only some runs have, such as a new method's, is no difference."""
    archives = {run.archive(launch): run for run in runs for launch in run.launches}
    if None in archives:  # a run that has kept no code
        commits = ((run, launch["commit"]) for run in runs for launch in run.launches)
        unlike = _unlike(commits)
        return unlike and f"Their commits:{unlike}"
    versions: dict[str, dict[int, Stored]] = defaultdict(dict)
    for archive, run in archives.items():
        for name, checksum in checksums(archive).items():
            versions[name].setdefault(checksum, run)
    changed = [name for name, each in versions.items() if len(each) > 1]
    if not changed:
        return ""
    examples = dict.fromkeys(run.name for run in versions[changed[0]].values())
    return f"To see how, use --diff on {' and '.join([*examples][:2])}:{first_few(changed, FEW)}"


def _different_data(runs: Sequence[Stored]) -> Iterator[str]:
    """Runs that ask for different data may have it."""
    alike: dict[str, list[Stored]] = defaultdict(list)
    for run in runs:
        asked = {k[5:]: v for k, v in run.settings.items() if k.startswith("data.")}
        alike[repr(sorted((k, v) for k, v in asked.items() if k not in PLAN_KEYS))].append(run)
    for same in alike.values():
        known = [(run, run.data) for run in same if len(same) > 1 and run.data]
        if unlike := _unlike(
            (run, f"{data['sizes']}, hash {data['content']}") for run, data in known
        ):
            yield f"The runs were made with different data:{unlike}"


def _unlike(values: Iterable[tuple[Stored, Hashable]]) -> str:
    """Each value with a run that has it. Nothing, if all have the same."""
    examples: dict[Hashable, Stored] = {}
    for run, value in values:
        examples.setdefault(value, run)
    lines = [f"{value}, as in {run.name}" for value, run in examples.items()]
    return first_few(lines, FEW) if len(lines) > 1 else ""
