"""A wrong `data.sharded` is caught at start-up, with our own streams and with real libraries'."""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from instep import Refused
from tests import curve, kit
from tests.helpers import summary

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

SAMPLES = curve.Curve(50)


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


class Own(IterableDataset):
    def __init__(self, by_rank=False, by_worker=False, noise=None):
        self.by_rank, self.by_worker, self.noise = by_rank, by_worker, noise

    def __iter__(self):
        indices, worker, dice = range(50), get_worker_info(), random.Random()
        indices = indices[kit.rank() :: ranks()] if self.by_rank else indices
        indices = indices[worker.id :: worker.num_workers] if self.by_worker and worker else indices
        for index in indices:
            noise = {None: 0, "global": torch.randn(4), "own": dice.random()}[self.noise]
            yield SAMPLES[index][0] + noise, SAMPLES[index][1]


class Synthetic(IterableDataset):
    """Every sample is drawn anew, so the ranks' own seeds are all the sharding that it needs."""

    def __iter__(self):
        return ((torch.randn(4), torch.tensor([float(n % 2)])) for n in range(50))


def web(by_rank=False):
    import webdataset

    folder = Path(f"shards-{kit.rank()}")
    folder.mkdir(exist_ok=True)
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for index in range(shard, 50, 4):
                writer.write({"__key__": str(index), "cls": index})
    splitter = webdataset.split_by_node if by_rank else lambda shards: shards
    urls = f"{folder}/{{0..3}}.tar"
    stream = webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=splitter)
    return stream.decode().map(lambda row: SAMPLES[row["cls"]])


def hub(by_rank=False):
    import datasets
    from datasets.distributed import split_dataset_by_node

    table = datasets.Dataset.from_dict(
        {"x": SAMPLES.inputs.tolist(), "y": SAMPLES.targets.tolist()}
    )
    stream = table.to_iterable_dataset(num_shards=4).with_format("torch")
    return split_dataset_by_node(stream, kit.rank(), ranks()) if by_rank else stream


def by_column(samples):
    return [torch.stack([sample[key] for sample in samples]) for key in "xy"]


def streams(kind, sharded, workers=0, val=None, **options):
    listed = "".join(f",{name}:{value}" for name, value in options.items())
    section = f"{{_target_:{curve.path(kind)}{listed}}}"
    sections = ["~data.train", "~data.val", f"+data.train={section}", f"+data.val={val or section}"]
    settings = [f"data.sharded={sharded}", f"data.num_workers={workers}", "trainer.max_steps=2"]
    return curve.overrides(*sections, *settings, collate=by_column if kind is hub else None)


SAME, DIFFERENT = "ranks 0 and 1 get the same samples", "ranks 0 and 1 get different samples"
RIGHT = {
    "whole": streams(Own, False, workers=2),
    "whole-own-noise": streams(Own, False, noise="own"),
    "divided": streams(Own, True, workers=2, by_rank=True, by_worker=True),
    "synthetic": streams(Synthetic, True, val=f"{{_target_:{__name__}.Own,by_rank:true}}"),
    "web-divided": streams(web, True, workers=2, by_rank=True),
    "web-whole": streams(web, False),
    "hub-divided": streams(hub, True, workers=2, by_rank=True),
    "hub-whole": streams(hub, False, workers=1),
}
WRONG = {
    "undivided": (streams(Own, True), SAME),
    "undivided-global-noise": (streams(Own, True, noise="global"), SAME),
    "undivided-own-noise": (streams(Own, True, noise="own"), SAME),
    "not-by-worker": (streams(Own, True, workers=2, by_rank=True), "two workers of rank 0"),
    "divided-twice": (streams(Own, False, by_rank=True, noise="own"), DIFFERENT),
    "web-undivided": (streams(web, True, workers=2), SAME),
    "web-divided-twice": (streams(web, False, by_rank=True), DIFFERENT),
    "hub-undivided": (streams(hub, True, workers=2), SAME),
    "hub-divided-twice": (streams(hub, False, by_rank=True), DIFFERENT),
}


@pytest.fixture
def runs(on_ranks):
    return on_ranks("sharding", 2, RIGHT | {name: call for name, (call, _) in WRONG.items()})


@pytest.mark.parametrize("name", RIGHT)
def test_the_right_setting_counts_every_sample_once(runs, name):
    assert curve.error_of(runs, name) is None
    assert summary(runs / name)["metrics"]["val/samples"] == 50


@pytest.mark.parametrize("name", WRONG)
def test_the_wrong_setting_is_refused_before_the_first_step(runs, name):
    assert WRONG[name][1] in curve.error_of(runs, name)
    assert not (runs / name / "checkpoints").exists()


def test_one_ranks_workers_are_compared_too():
    with pytest.raises(Refused, match="two workers of rank 0 get the same samples"):
        curve.train(*streams(Own, True, workers=2)[1:])
