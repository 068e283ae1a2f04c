"""Data that is moved, mended, grown or replaced: what a resume and an evaluation do with it."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from instep import Refused, Rows, evaluate, fit, load_config, load_run
from instep.utils import checkpoint_file
from tests import ROOT, curve
from tests.data import photos
from tests.data.photos import learn, scored
from tests.helpers import EVAL, assert_same_run, contents, scores_on

pytestmark = pytest.mark.slow

LONGER = "trainer.max_steps=12"

# ---- Files


@pytest.fixture
def splits():
    """A run on photos/, with its files by split."""
    photos.make("photos")
    learn("data.folds=4", "data.fold=2", "checkpoint.keep_every=3")
    return {name: scored(f"split={name}") for name in ("train", "val", "test")}


def resume(*overrides):
    return fit(load_config(["resume=run", LONGER, *overrides]))


def renamed(root):
    files = sorted(Path(root).glob("*/*"))
    for number, file in enumerate(reversed(files)):
        file.rename(file.with_name(f"photo {number}.bmp"))


def listed_backwards(root):
    photos.table(root, change=reversed)
    return ["data.labels=labels.csv"]


@pytest.mark.parametrize("change", [lambda root: None, renamed, listed_backwards])
def test_the_same_files_elsewhere_resume_exactly_and_keep_their_splits(splits, change):
    learn("data.folds=4", "data.fold=2", LONGER, folder="whole")
    Path("photos").rename("moved")
    overrides = ["data.root=moved", *(change("moved") or [])]
    own = load_run("run").metrics
    for name in ("val", "test"):  # `data=` sets the fold back, which must not count
        again = evaluate("run", ["data=image_folder", *overrides, f"split={name}"])
        assert again.metrics == scores_on(name, own)
    resume(*overrides)
    assert_same_run("run", "whole")
    earlier = evaluate("run/checkpoints/step_00000003.pt")  # written before the move
    assert earlier.metrics["test/samples"] == own["test/samples"]


def test_a_few_mended_or_deleted_files_are_named_and_the_run_goes_on(splits, capsys):
    mended, deleted, lost_test = splits["train"][0], splits["train"][1], splits["test"][0]
    Image.new("RGB", (8, 8)).save(f"photos/{mended}")  # of the same size in bytes
    for name in (deleted, lost_test):
        Path("photos", name).unlink()
    capsys.readouterr()
    assert resume().metrics["test/samples"] == len(splits["test"]) - 1
    warned = capsys.readouterr().err
    assert all(f"  {name}\n" in warned for name in (mended, deleted, lost_test))
    assert scored() == splits["test"][1:] and mended in capsys.readouterr().err


def test_a_grown_folder_keeps_the_runs_own_samples(splits, capsys):
    learn("data.folds=4", "data.fold=2", LONGER, folder="whole")
    photos.make("photos", each=20, seed=1, first=100)
    assert scored() == splits["test"]
    assert "New, and left out: 40 samples" in capsys.readouterr().err
    resume()
    assert_same_run("run", "whole")
    labels = torch.cat([labels for _, labels in load_run("run").batches("test")])
    assert len(labels) == len(splits["test"])


def test_a_folder_that_has_shrunk_much_is_scored_but_not_resumed(splits):
    gone = splits["train"][:15] + splits["test"][:1]
    for name in gone:
        Path("photos", name).unlink()
    before = contents("run")
    with pytest.raises(Refused, match=r"Missing \(16\)"):
        resume()
    assert contents("run") == before and scored() == splits["test"][1:]


@pytest.mark.thorough
@pytest.mark.parametrize("extension", ["bmp", "png"])
def test_a_resized_copy_is_known_by_its_looks(splits, extension):
    for file in Path("photos").glob("*/*"):
        target = Path("large", file.parent.name, f"{file.stem}.{extension}")
        target.parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((16, 16)).save(target)
    assert scored("data.root=large") == [n.replace("bmp", extension) for n in splits["test"]]
    with pytest.raises(Refused, match=r"Changed \(60\)"):
        resume("data.root=large")


@pytest.mark.thorough
@pytest.mark.parametrize("each", [30, 12, 2])
def test_other_files_with_the_same_names_are_all_scored_and_not_resumed(splits, each):
    photos.make("other", each, seed=1)
    assert len(scored("data.root=other")) == 2 * each
    with pytest.raises(Refused, match="other ones"):
        resume("data.root=other")


def test_training_files_among_new_ones_are_left_out(splits, capsys):
    photos.make("other", 5, seed=1, first=100)
    for number, name in enumerate(splits["train"][:3]):
        shutil.copy(f"photos/{name}", f"other/ant/000{number}.bmp")
    rows = evaluate("run", ["data.root=other"]).predictions
    assert [int(row["index"]) for row in rows] == list(range(3, 13))
    assert "3 samples are left out, because the run has trained" in capsys.readouterr().err
    assert len(scored("data.root=other", "split=all")) == 13


def test_training_files_alone_are_refused_unless_they_have_no_labels(splits):
    for folder in ("labelled/ant", "flat"):
        Path(folder).mkdir(parents=True)
        for name in splits["train"][:5]:
            shutil.copy(f"photos/{name}", folder)
    with pytest.raises(Refused, match="has trained on"):
        scored("data.root=labelled")
    assert len(scored("data.root=flat")) == 5


def test_a_test_file_that_was_overwritten_with_a_training_file_is_not_scored(splits):
    shutil.copy(f"photos/{splits['train'][0]}", f"photos/{splits['test'][0]}")
    assert scored() == splits["test"][1:]


@pytest.mark.parametrize("had_one", [False, True])
def test_a_new_test_folder_beside_the_training_files_is_what_gets_scored(had_one):
    photos.make("photos/train")
    if had_one:
        photos.make("photos/test", each=2, seed=1)
    learn()
    shutil.rmtree("photos/test", ignore_errors=True)
    photos.make("photos/test", each=4, seed=2, first=100)
    assert scored() == [f"test/{name}/{n}.bmp" for name in ("ant", "bee") for n in range(100, 104)]


def test_a_label_table_moves_with_its_images():
    photos.table(photos.make("photos"))
    learn("data.labels=labels.csv")
    own = scored()
    Path("photos").rename("moved")
    assert scored("data.root=moved") == own and resume("data.root=moved").summary["step"] == 12


def test_a_table_that_moves_training_files_into_test_changes_no_score(splits):
    def all_for_testing(rows):
        return [f"{row},test" for row in rows]

    photos.table("photos", change=all_for_testing, header="path,label,split")
    assert scored("data.labels=labels.csv") == splits["test"]


@pytest.mark.thorough
def test_a_checkpoint_alone_knows_its_samples_on_several_ranks(splits, start):
    shutil.copy("run/checkpoints/best.pt", "model.pt")
    photos.make("photos", each=3, seed=1, first=100)
    start(*EVAL, "ckpt=model.pt", "trainer.gpus=2", "data.num_workers=1", "run_dir=out").ends()
    assert [row["path"] for row in load_run("out").predictions] == splits["test"]


def test_copies_across_the_splits_of_a_new_run_get_a_warning(capsys):
    photos.make("photos/train")
    photos.make("photos/test", each=2)
    learn()
    assert "test images, such as test/ant/0.bmp, are exact copies" in capsys.readouterr().err


# ---- Any Dataset


class Rowwise(Dataset):
    """Rows of four inputs and a target, with a class to cut by."""

    def __init__(self, path, noise=None, scale=1.0):
        self.rows, self.noise, self.scale = torch.load(path), noise, scale
        self.targets = (self.rows[:, 4] > 0).long()
        self.dice = random.Random()  # never seeded

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = {None: 0, "global": torch.randn(4), "own": self.dice.random()}[self.noise]
        return self.rows[index, :4] * self.scale + noise, self.rows[index, 4:], index


class Streamed(IterableDataset):
    def __init__(self, path):
        self.rows, self.epochs = Rowwise(path), 0

    def __iter__(self):
        self.epochs += 1
        return (self.rows[index] for index in range(len(self.rows)))


class ShowsTargets(curve.Regress):
    def evaluate(self, batch):
        return {"loss": self.loss(batch), "target": Rows(batch[1])}


def rows(size, seed=0):
    return torch.randn(size, 5, generator=torch.Generator().manual_seed(seed))


def dataset(key, path, kind="Rowwise", **options):
    listed = "".join(f",{name}:{value}" for name, value in options.items())
    return [f"data.{key}=null", f"data.{key}={{_target_:{__name__}.{kind},path:{path}{listed}}}"]


def on_rows(*overrides, size=200, folder="run", **options):
    torch.save(rows(size), "rows.pt")
    settings = ["data.val=null", *dataset("train", "rows.pt", **options), *overrides]
    return curve.train(*settings, task=ShowsTargets, folder=folder)


def targets(*overrides):
    return [float(row["target"]) for row in evaluate("run", overrides).predictions]


@pytest.mark.thorough
@pytest.mark.parametrize("noise", ["null", "global", "own"])
def test_a_moved_dataset_keeps_its_splits_and_its_run(noise):
    on_rows(noise=noise)
    own = targets()
    Path("rows.pt").rename("moved.pt")
    assert targets("data.train.path=moved.pt") == own and len(own) == 20
    assert resume("data.train.path=moved.pt").summary["step"] == 12


def shuffled(table):
    return table[torch.randperm(len(table), generator=torch.Generator().manual_seed(1))]


CHANGES = {
    "shuffled": shuffled,
    "shrunk": lambda table: table[:-30],
    "grown in front": lambda table: torch.cat([rows(30, seed=1), table]),
    "shifted near the end": lambda table: torch.cat([table[:-4], table[-3:], rows(1, seed=1)]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("noise", ["null", "global", "own"])
@pytest.mark.parametrize("change", CHANGES)
def test_rows_that_have_moved_are_not_resumed_and_never_scored_if_trained_on(change, noise):
    on_rows(noise=noise)
    trained = set(targets("split=train"))
    torch.save(CHANGES[change](rows(200)), "rows.pt")
    with pytest.raises(Refused, match="The data has changed"):
        resume()
    everything = CHANGES[change](rows(200))[:, 4].tolist()
    assert targets() == [target for target in everything if target not in trained]


@pytest.mark.parametrize("change", CHANGES)
def test_a_dataset_with_more_rows_than_probes_is_refused_then(change):
    on_rows(size=2000)
    torch.save(CHANGES[change](rows(2000)), "copy.pt")
    with pytest.raises(Refused, match="has trained on"):
        targets("data.train.path=copy.pt")


def test_rows_added_at_the_end_are_left_out():
    on_rows(LONGER, folder="whole")
    on_rows()
    own = targets()
    torch.save(torch.cat([rows(200), rows(50, seed=1)]), "rows.pt")
    assert targets() == own
    resume()
    assert_same_run("run", "whole")


def test_a_mended_label_is_named_and_moves_no_sample_to_another_split(capsys):
    on_rows()
    own, table = targets(), rows(200)
    row = next(n for n in range(200) if float(table[n, 4]) not in own)
    table[row, 4] *= -1  # now in the other class, which would change the cut
    torch.save(table, "rows.pt")
    assert targets() == own and resume().summary["step"] == 12
    assert capsys.readouterr().err.count(f"  sample {row}\n") == 2


def test_other_rounding_is_the_same_data_and_another_scale_the_same_samples():
    on_rows()
    own = targets()
    assert targets("+data.train.scale=3.0") == own
    torch.save(rows(200) * (1 + 1e-6), "rows.pt")
    assert resume().summary["step"] == 12
    torch.save(rows(200) * 2, "rows.pt")
    with pytest.raises(Refused, match="have other values"):
        resume("trainer.max_steps=16")


@pytest.mark.thorough
@pytest.mark.parametrize("key", ["train", "val", "test"])
@pytest.mark.parametrize("own_sets", [(), ("val",), ("val", "test")])
def test_new_data_is_scored_whole_and_old_data_never_in_its_place(key, own_sets):
    for seed, name in enumerate(("val", "test", "new"), 1):
        torch.save(rows(200 if name == "new" else 30, seed), f"{name}.pt")
    on_rows(*(each for name in own_sets for each in dataset(name, f"{name}.pt")))
    assert targets(*dataset(key, "new.pt")) == rows(200, 3)[:, 4].tolist()


def test_the_training_data_under_the_name_of_a_test_set_is_not_scored():
    on_rows(size=2000)
    trained = set(targets("split=train"))
    rest = [target for target in rows(2000)[:, 4].tolist() if target not in trained]
    assert targets(*dataset("test", "rows.pt")) == rest


def test_a_search_that_is_cut_short_warns(monkeypatch, capsys):
    on_rows()
    torch.save(rows(100, seed=1), "new.pt")
    targets("data.train.path=new.pt")
    assert "not ruled out" not in capsys.readouterr().err
    monkeypatch.setattr("instep.extras.changed_data.datasets.SEARCH_LIMIT", 50)
    assert len(targets("data.train.path=new.pt")) == 100
    assert "not ruled out: only its first 50 samples" in capsys.readouterr().err


class Prepared(Rowwise):
    """As people prepare tables and images: every value depends on all rows, or on chance."""

    def __init__(self, path, augment=False):
        super().__init__(path)
        self.inputs = (self.rows[:, :4] - self.rows[:, :4].mean(0)) / self.rows[:, :4].std(0)
        self.augment, self.labels = augment, self.targets.tolist()

    def __getitem__(self, index):
        inputs = self.inputs[index] + 9 * torch.randn(4) * self.augment
        return inputs, torch.tensor([float(index)]), self.labels[index]


@pytest.mark.parametrize("path", ["rows.pt", "copy.pt"])
def test_a_table_that_standardises_itself_may_grow(path):
    on_rows(kind="Prepared")
    own = targets()
    torch.save(torch.cat([rows(200), rows(3, seed=1)]), path)
    assert targets(f"data.train.path={path}") == own


@pytest.mark.parametrize("part", [slice(1, None), slice(-1), slice(120)])
def test_a_table_that_standardises_itself_is_not_new_once_it_has_shrunk(part):
    on_rows(kind="Prepared")
    torch.save(rows(200)[part], "rows.pt")
    with pytest.raises(Refused, match="may be the training data in another form"):
        targets()


def test_turning_a_datasets_own_augmentation_off_keeps_the_splits():
    on_rows(kind="Prepared", augment=True)
    own, trained = targets(), targets("split=train")
    assert targets("data.train.augment=false") == own
    again = targets(*dataset("test", "rows.pt", "Prepared"))
    assert len(again) == 200 - len(trained) and not set(again) & set(trained)


def test_many_changed_labels_are_not_resumed(capsys):
    on_rows(kind="Prepared")
    torch.save(rows(200) * torch.tensor([1, 1, 1, 1, -1]), "rows.pt")
    with pytest.raises(Refused, match="have other values"):
        resume()
    assert len(targets()) == 20 and "Their values differ" in capsys.readouterr().err


def test_a_new_run_whose_test_set_holds_training_samples_gets_a_warning(capsys):
    torch.save(rows(200)[:50], "part.pt")
    torch.save(rows(50, seed=1), "apart.pt")
    on_rows(*dataset("test", "part.pt"), *dataset("val", "apart.pt"))
    warned = capsys.readouterr().err
    assert "The test set holds training samples" in warned and "The val set" not in warned


def test_a_stream_may_move_but_not_change_its_order():
    torch.save(rows(30, seed=1), "val.pt")
    stream = ["data.sharded=false", *dataset("val", "val.pt", "Streamed")]
    on_rows(*stream, kind="Streamed")
    Path("rows.pt").rename("moved.pt")
    assert resume("data.train.path=moved.pt").summary["step"] == 12
    torch.save(shuffled(rows(200)), "moved.pt")
    with pytest.raises(Refused, match="in another order"):
        resume("trainer.max_steps=16")
    with pytest.raises(Refused, match="has trained on"):
        targets()


# ---- Text, and the shipped sets


def test_a_text_that_holds_the_training_text_is_not_new():
    if not (ROOT / "conf/experiment/shakespeare.yaml").exists():
        pytest.skip("this project has left the example out")
    dice = random.Random(0)
    old, new = ("".join(dice.choices("abcdefgh \n", k=size)) for size in (5000, 1000))
    for name, text in {"old": old, "new": new, "both": "abc" + old + new}.items():
        Path(name).write_text(text)
    small = ["trainer.max_steps=2", "model.layers=1", "data.batch_size=2", "task.sample_length=1"]
    settings = ["experiment=shakespeare", "data.root=old", "data.val_fraction=0.3", *small]
    run = fit(load_config([*settings, "logger=none", "run_dir=run"]))
    shutil.copy("old", "copy")
    assert evaluate(run, ["data=text", "data.root=copy"]).metrics == scores_on("val", run.metrics)
    Path("mended").write_text(old[:100] + old[101:])
    assert resume("data.root=mended", "trainer.max_steps=3").summary["step"] == 3
    assert evaluate(run, ["data.root=new"]).metrics["test/samples"] == 16
    with pytest.raises(Refused, match="has trained on"):
        evaluate(run, ["data.root=both"])


def test_a_shipped_set_is_scored_on_the_runs_own_fold():
    settings = ["model=mlp", "data.folds=5", "data.fold=1", "trainer.max_steps=2", "logger=none"]
    run = fit(load_config(settings))
    assert evaluate(run, ["data.fold=3", "split=val"]).metrics == scores_on("val", run.metrics)


# ---- Runs of the first release have no record


def as_of_first_release(folder):
    for path in Path(folder, "checkpoints").iterdir():
        saved = checkpoint_file.read(path)
        del saved["data"]["samples"]
        checkpoint_file.write(path.with_suffix(".new"), saved)
        path.with_suffix(".new").replace(path)


def test_an_old_run_gets_a_record_from_its_data_while_that_is_in_place(splits, capsys):
    as_of_first_release("run")
    shutil.copytree("photos", "copy")
    Path("copy", splits["train"][0]).unlink()
    assert scored("data.root=copy") == splits["test"]
    shutil.rmtree("photos")
    scored("data.root=copy")
    assert "overlap with its training samples is not ruled out" in capsys.readouterr().err


def test_an_old_runs_dataset_in_another_place_needs_a_word_on_what_it_is():
    on_rows()
    own = targets()
    as_of_first_release("run")
    Path("rows.pt").rename("moved.pt")
    with pytest.raises(Refused, match="may be the run's data in another place"):
        targets("data.train.path=moved.pt")
    assert targets("data.train.path=moved.pt", "split=test") == own
