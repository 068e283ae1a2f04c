import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from instep import Plan, Refused, fit, load_config
from instep.data.image_folder import image_folder

COLOURS = {"=1+1": (0, 0, 220), "green": (0, 220, 0), "red": (220, 0, 0)}


def save(path, colour=(9, 9, 9), size=(20, 14), mode="RGB", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path, **options)


def class_folders(root, count=10, classes=COLOURS):
    for name in classes:
        for number in range(count):
            save(f"{root}/{name}/{name[-1]}{number}.png", COLOURS[name], (12 + number, 30 - number))


def listing(data):
    """Each split's files, with their class names."""
    plan, classes = Plan(0, 1, 999), data.info["classes"]
    return {
        name: dict(
            zip(
                split.paths, (classes[n] for n in next(split.eval_batches(plan))[1][1]), strict=True
            )
        )
        for name, split in data.splits.items()
    }


def test_missing_splits_are_cut_by_class_and_the_same_every_time():
    class_folders("a")
    shutil.copytree("a", "b")
    first = listing(image_folder("a"))
    assert first == listing(image_folder("b"))
    assert [sorted(first[name].values()) for name in ("val", "test")] == [sorted(COLOURS)] * 2
    assert sorted([*first["train"], *first["val"], *first["test"]]) == sorted(first["all"])


def test_split_folders_are_kept_even_if_one_lacks_a_class():
    class_folders("a/Train")
    class_folders("a/valid", 2, ["red"])
    class_folders("a/test", 1, ["green", "red"])
    found = listing(image_folder("a"))
    assert [len(found[name]) for name in ("train", "val", "test")] == [30, 2, 2]
    assert all(
        path.split("/")[1] == name for split in found.values() for path, name in split.items()
    )


def test_a_class_may_be_named_train():
    for name in ("car", "train"):
        for number in range(4):
            save(f"a/{name}/{number}.png")
    assert image_folder("a").info["classes"] == ["car", "train"]


def test_images_are_read_as_people_have_them():
    save("a/x/grey.PNG", (200, 200, 200), mode="L")
    save("a/x/cmyk.JPG", (200, 200, 200), (300, 40), "CMYK")
    save("a/x/deeper/palette.gif", (204, 204, 204), mode="P")
    Image.fromarray(np.full((9, 9), 200 * 257, np.uint16)).save("a/x/sixteen.png")
    Image.new("RGBA", (9, 9), (0, 0, 0, 55)).save("a/x/clear.png")
    sideways = Image.new("RGB", (16, 16))
    sideways.paste((255, 255, 255), (0, 0, 8, 16))
    exif = sideways.getexif()
    exif[0x0112] = 6  # the left edge is the top
    Path("a/y").mkdir()
    sideways.save("a/y/phone.jpeg", exif=exif)
    for litter in (
        "a/x/.hidden.jpg",
        "a/x/Thumbs.db",
        "a/notes.txt",
        "a/__MACOSX/x/a.jpg",
        "a/.git/b.png",
    ):
        Path(litter).parent.mkdir(parents=True, exist_ok=True)
        Path(litter).write_text("no image")
    save("a/stray.png")

    data = image_folder("a", size=8)
    _, (images, labels) = next(data.splits["all"].eval_batches(Plan(0, 1, 99)))
    assert data.info["classes"] == ["x", "y"] and labels.tolist() == [0] * 5 + [1]
    assert ((images[:5] + 1) * 127.5 - 200).abs().max() < 6
    assert images[5, :, 0].min() > 0.9 and images[5, :, -1].max() < -0.9


def test_an_unreadable_image_is_named_before_training():
    class_folders("a")
    save("a/red/cut.jpg", size=(200, 200))
    Path("a/red/cut.jpg").write_bytes(Path("a/red/cut.jpg").read_bytes()[:700])
    with pytest.raises(Refused, match=r"a/red/cut\.jpg"):
        fit(load_config(["data=image_folder", "data.root=a"]))
    assert not Path("runs").exists()


CLEAN = "path,label\n" + "".join(
    f"img/{n}.png,{'cat' if n % 2 else 'sea lion'}\n" for n in range(12)
)
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "a title and empty rows": "My labels, 2nd try\n\n"
    + CLEAN.replace("\nimg/3", "\n,\n\nimg/3")
    + ",\n",
    "other headers": CLEAN.replace("path,label", " File Name , CLASS "),
    "bare names": CLEAN.replace("img/", "").replace(".png", ""),
    "letter case": CLEAN.replace("img/3.png,cat", "IMG/3.PNG, Cat "),
    "more columns": "".join(f"{n},{line},x\n" for n, line in enumerate(CLEAN.splitlines())),
    "another order": "path,label\n" + "\n".join(reversed(CLEAN.splitlines()[1:])),
}


@pytest.fixture
def table():
    for number in range(12):
        save(f"a/img/{number}.png")

    def table(text):
        Path("labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return listing(image_folder("a", "labels.csv"))

    return table


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_ones_result(table, how):
    clean = table(CLEAN)
    assert clean["all"]["img/3.png"] == "cat" and len(clean["all"]) == 12
    assert table(SAVED[how]) == clean


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (CLEAN + "img/99.png,cat\n", "line 14: 'img/99.png' is no image"),
        (CLEAN + "img/3.png,dog\n", "line 14: img/3.png is listed above"),
        (CLEAN.replace("3.png,cat", "3.png,"), "3.png has no label"),
        (CLEAN.replace("3.png,cat", "3.png,cat, big"), "line 5 has more cells"),
        (CLEAN.replace("path,label\n", ""), "needs a header row"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_gets_a_message_with_the_cause(table, text, named):
    with pytest.raises(Refused, match=named):
        table(text)
