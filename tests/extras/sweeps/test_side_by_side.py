"""`launcher.parallel`."""

import json
import os
import re
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Refused
from instep.extras.sweeps.nodes import Need, Node, free_seat, this_machine
from tests import kit
from tests.extras.sweeps.test_sweep import Fragile, table
from tests.helpers import TINY, TRAIN, assert_same_run, read_terminal, summary, wait_for

SWEEP = (*TRAIN, *TINY, "-m", "run_dir=sweep")
ANY_THREADS = ("env", "-u", "OMP_NUM_THREADS")


class Telling(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        node = os.environ.get("SLURMD_NODENAME")
        kit.note("where", threads=torch.get_num_threads(), visible=visible, node=node)
        print("the same warning in each trial", file=sys.stderr)


def both_dawdle(command):
    wait_for(
        lambda: len({note["pid"] for note in command.notes("dawdling")}) == 2,
        explain=lambda: command.output,
    )


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3), st.lists(st.integers(1, 4)), st.booleans()
)
def test_gpus_are_shared_evenly_and_only_by_trials_of_one_rank(sizes, needs, may_share):
    nodes = [Node(f"n{number}", 8, gpus) for number, gpus in enumerate(sizes)]
    load = Counter()
    for count in needs:
        if count > max(sizes):
            with pytest.raises(Refused, match="no node"):
                free_seat(nodes, Need("gpus", count), may_share)
            continue
        idle = [sum(load[node, gpu] == 0 for gpu in range(node.gpus)) for node in nodes]
        seat = free_seat(nodes, Need("gpus", count), may_share)
        assert bool(seat) == (max(idle) >= count or (may_share and count == 1))
        if seat:
            lowest = min(load[node, gpu] for node in nodes for gpu in range(node.gpus))
            assert len(set(seat.gpus) & set(range(seat.node.gpus))) == count
            assert {load[seat.node, gpu] for gpu in seat.gpus} == {lowest}
            seat.take()
            load.update((seat.node, gpu) for gpu in seat.gpus)


def test_ctrl_c_saves_every_trial_and_each_ends_with_the_bits_that_it_has_alone(start, unbroken):
    words = [*SWEEP, "seed=0,1,2", "launcher.parallel=2"]
    sweep = start(*words, fault={"what": "dawdle", "step": 15, "seconds": 1.5})
    both_dawdle(sweep)
    os.killpg(sweep.process.pid, signal.SIGINT)
    assert "Continue it with" in sweep.ends(130).output
    assert [row["status"] for row in table()] == ["interrupted", "interrupted", "waiting"]
    assert summary("sweep/seed-0")["step"] >= 15 <= summary("sweep/seed-1")["step"]

    again = start(*words).ends()
    assert again.output.count("finished at step 60") == 3 and "step 60/60" not in again.output
    assert "step 60/60" in Path("sweep/seed-2/log.txt").read_text()
    assert_same_run("sweep/seed-0", unbroken(1))


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_alone_leaves_no_process(start, number):
    settings = ["seed=0,1", "launcher.parallel=2", "data.num_workers=1"]
    sweep = start(*SWEEP, *settings, fault={"what": "dawdle", "step": 15})
    both_dawdle(sweep)
    sweep.process.send_signal(number)
    sweep.ends(128 + number if number == signal.SIGTERM else -number)
    saved = [summary(f"sweep/seed-{seed}")["status"] == "interrupted" for seed in (0, 1)]
    assert saved == [number == signal.SIGTERM] * 2


@pytest.mark.thorough
def test_a_crash_costs_one_trial_and_the_others_may_have_several_ranks(start, unbroken):
    task = f"task._target_={Fragile.__module__}.Fragile"
    settings = [task, "+task.trouble=crash,none", "trainer.gpus=2,1", "launcher.parallel=2"]
    assert "2 of the trials failed" in start(*SWEEP, *settings).ends(1).output
    assert [row["status"] for row in table()] == ["failed"] * 2 + ["finished"] * 2
    assert summary("sweep/task.trouble-crash_trainer.gpus-1")["status"] == "failed"
    for ranks in (1, 2):
        assert_same_run(f"sweep/task.trouble-none_trainer.gpus-{ranks}", unbroken(ranks))


@pytest.mark.lengthy
def test_trials_share_the_cores_and_one_that_has_begun_keeps_its_threads(start):
    cores = this_machine().cores
    settings = [f"task._target_={__name__}.Telling", "++launcher.rehearse=false"]
    start(
        "env", "OMP_NUM_THREADS=2", *SWEEP, *settings, "seed=range(1)", "trainer.max_steps=3"
    ).ends()
    begun = json.loads(Path("sweep/sweep.json").read_text())["trials"]["seed-0"]["threads"]
    assert begun == min(2, cores)

    more = ["seed=0,1,2", "trainer.max_steps=6", f"launcher.parallel={cores + 1}"]
    done = start(*ANY_THREADS, *SWEEP, *settings, *more).ends()
    assert sorted(note["threads"] for note in done.notes("where")) == [1, 1, begun]
    assert [int(row["threads"]) for row in table()] == [begun, 1, 1]
    assert done.output.count("the same warning in each trial") == 1


@pytest.mark.lengthy
def test_a_terminal_shows_one_live_table(start):
    ours, theirs = os.openpty()
    on_terminal = ["sh", "-c", f'exec "$@" > {os.ttyname(theirs)}', "sh"]
    words = [*on_terminal, *SWEEP, "seed=0,1,2", "launcher.parallel=2", "trainer.max_steps=20"]
    sweep = start(*words, fault={"what": "dawdle", "step": 15}, env={"TERM": "xterm"})
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_terminal, ours)
        try:
            sweep.ends()
        finally:
            os.close(theirs)
    text = shown.result().decode()
    assert "2 running; 1 waiting" in text
    assert re.search(r"1\d/20 +[\d.]+ +[\d.]+ +CPU +seed-1", text)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["-m", "launcher.parallel=1,2"], "for the whole sweep"),
        (["-m", "seed=0,1", "launcher.parallel=0"], "from 1 up or auto"),
        (["-m", "seed=0,1", "launcher.parallel=2", "launcher=torchrun"], "each node"),
        (["sweep=halving", "seed=0,1"], "halving.first_step=100"),
        (["halving.first_step=5"], "Add sweep=halving"),
        (["sweep=halving", "halving.first_step=5", "halving.factor=1"], "from 2 up"),
        (
            ["sweep=halving", "halving.first_step=5", "checkpoint.monitor=val/loss,val/median"],
            "one",
        ),
    ],
)
@pytest.mark.thorough
def test_what_cannot_work_is_refused_before_a_trial_starts(tiny, settings, named):
    assert named in tiny(*settings).ends(2).output
    assert not Path("run").exists()


@pytest.mark.cuda
def test_trials_share_the_gpus_and_keep_their_bits(start):
    on_gpu = [
        f"task._target_={__name__}.Telling",
        "trainer.device=cuda",
        "trainer.deterministic=true",
    ]
    count = torch.cuda.device_count()
    done = start(
        *SWEEP, *on_gpu, f"seed=range({2 * count})", f"launcher.parallel={2 * count}"
    ).ends()
    of_trials = [note for note in done.notes("where") if note["pid"] != done.process.pid]
    assert len({note["visible"] for note in of_trials}) == count
    start(*TRAIN, *TINY, *on_gpu, "trainer.gpus=1", "run_dir=alone").ends()
    assert_same_run("sweep/seed-0", "alone")
