"""`-m` and `sweep=`: many runs from one command, and the tables that compare runs.

command.py plans the trials, sweep.py takes them through their rounds, and pool.py runs them.
"""

from ...utils.errors import Refused
from .. import Extra


class Main(Extra):
    """For a single run that has one of this extra's keys. A sweep's trials have none."""

    def check(self, ranks: int) -> None:
        if self.config.get("halving", {}).get("first_step"):
            raise Refused("halving.first_step compares the trials of a sweep. Add sweep=halving.")
