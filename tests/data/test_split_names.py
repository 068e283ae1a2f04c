from pathlib import Path

import pytest

from instep.data.image_folder.listing import _splits_by_folder
from instep.loading.split_names import splits_of


@pytest.mark.parametrize(
    "expected",
    [
        {"train_2": "train", "Eval": "val", "train-00003": "train", "validation": "val"},
        {"test-00000-of-00001": "test", "dev1": "val", "web.training": "train"},
        {"my_train_set_train_0": "train", "my_train_set_val_0": "val"},
        {"train_0": "train", "train_1": "train"},
        {"train": "train", "train_without_test": None, "pretrain": None, "interval": None},
        {"train_val": None},
    ],
)
def test_a_name_belongs_to_one_split_or_to_none(expected):
    assert splits_of(list(expected)) == expected


def test_image_folders_follow_the_rule_but_a_class_is_no_split():
    def splits(*paths):
        return _splits_by_folder(Path(), [path.split("/") for path in paths])

    named = {"train_1": "train", "eval": "val", "test": "test"}
    assert splits("train_1/cat/a.png", "eval/cat/b.png", "test/c.png") == named
    assert splits("bullet_train/a.png", "test_tube/b.png") == {}
