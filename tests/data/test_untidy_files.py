"""Links, deep images, label tables with mistakes, and caches that are not as they were left."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from instep import Plan, Refused
from instep.data.image_folder import decoding, image_folder
from instep.loading import context
from instep.utils.project import cache_folder
from tests.data import photos


def files_of(*arguments, **options):
    data = image_folder("photos", *arguments, **options)
    return sorted(path for name in ("train", "val", "test") for path in data.splits[name].paths)


def as_in_the_first_release():
    return context.entered(context.Context(Plan(0, 1, 1), stored={"info": {}}))


# ---- Links

LINKS = {
    "a folder inside itself": ("ant/again", "."),
    "the root inside a class": ("ant/up", ".."),
    "the root's parent": ("ant/out", "../.."),
    "a second name for a class": ("aa", "ant"),
    "a second name for a file": ("ant/00.bmp", "0.bmp"),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_file_counts_once_however_many_paths_lead_to_it(link, capsys):
    photos.make("photos")
    photos.make("neighbours", seed=1)
    clean, (name, target) = files_of(), LINKS[link]
    Path("photos", name).symlink_to(target)
    assert files_of() == clean and f"  {name} is " in capsys.readouterr().err


def test_hard_links_count_once_and_a_table_may_use_either_name():
    photos.make("photos")
    clean = files_of()
    Path("photos/ant/twin.bmp").hardlink_to("photos/ant/1.bmp")
    Path("photos/wasp").symlink_to("bee")
    assert files_of() == clean
    rows = [f"{path.replace('bee/', 'wasp/')},{path[:3]}" for path in [*clean, "ant/twin.bmp"]]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    assert files_of("labels.csv") == clean
    with as_in_the_first_release():
        assert len(files_of()) == 91


@pytest.mark.parametrize("name", ["wasp", "ant/99.bmp"])
def test_a_dangling_link_is_named(name):
    photos.make("photos")
    Path("photos", name).symlink_to("/unmounted/disk")
    with pytest.raises(Refused, match=rf"{name}.* link to /unmounted/disk, which does not exist"):
        files_of()


@pytest.mark.slow
def test_an_unreadable_image_may_be_skipped():
    photos.make("photos")
    broken = image_folder("photos").splits["test"].paths[0]
    Path("photos", broken).write_bytes(b"cut short")
    with pytest.raises(Refused, match=r"data\.skip_unreadable=1"):
        photos.learn()
    run = photos.learn("data.skip_unreadable=1")
    assert run.summary["skipped"]["samples"] == [f"Sample {broken} of test"]
    assert run.metrics["test/samples"] == len(photos.scored()) == 5


# ---- More than 8 bits

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def deep_folder(make, root="photos"):
    for number in range(20):
        Path(root, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(make(number)).save(Path(root, "ab"[number % 2], f"{number}.tif"))


def pictures(**options):
    split = image_folder("photos", size=8, channels=1, **options).splits["all"]
    return (next(split.eval_batches(Plan(0, 1, 99)))[1][0][:, 0] + 1) / 2


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("float32", 0, 1),
        ("float32", 290, 300),
        ("float32", -1e-3, 1e-3),
        ("uint16", 0, 4095),
        ("uint16", 0, 65535),
        ("int32", -1000, 3000),
        ("int32", 0, 10**7),
    ],
)
def test_deep_images_keep_their_contrast_and_a_darker_one_stays_darker(dtype, black, white):
    deep_folder(lambda n: (black + (white - black) * RAMP / (1 + (n == 0))).astype(dtype))
    darker, *others = pictures()
    torch.testing.assert_close(others[0], torch.tensor(RAMP).float(), atol=0.01, rtol=0)
    torch.testing.assert_close(darker, others[0] / 2, atol=0.01, rtol=0)


def test_a_nan_pixel_is_black_and_an_old_run_reads_as_it_did(capsys):
    deep_folder(lambda _: np.where(RAMP == 0, np.nan, RAMP).astype("float32"))
    assert pictures()[0, 0, 0] == 0 and pictures().max() == 1
    with as_in_the_first_release():
        assert pictures().max() < 0.01
    assert "almost one shade" in capsys.readouterr().err


def test_one_outlier_that_would_flatten_the_rest_is_refused():
    deep_folder(lambda number: (RAMP * (1e6 if number == 0 else 1)).astype("float32"))
    with pytest.raises(Refused, match="19 images would be almost one shade"):
        pictures()


def test_12_bit_colour_is_refused():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = (RAMP * 4095).repeat(3, 1).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    for name in ("a", "b"):
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "0.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")
        )
    with pytest.raises(Refused, match="almost one shade"):
        pictures()


# ---- Label tables


def with_cell(row, cell, column=2):
    def change(rows):
        cells = [[*each.split(","), ""] for each in rows]
        for number, content in zip(row, cell, strict=True):
            cells[number][column] = content
        return map(",".join, cells)

    photos.make("photos")
    photos.table("photos", change=change, header="path,label,note")
    return "photos/labels.csv"


@pytest.mark.parametrize(
    ("rows", "cells", "column"),
    [([40], ['"12 inch'], 2), ([40, 45], ['"tall', 'wide"'], 2), ([40], ['"bee'], 1)],
)
def test_an_unclosed_quote_is_named_with_its_line(rows, cells, column):
    with pytest.raises(Refused, match="line 42 opens a quote"):
        files_of(with_cell(rows, cells, column))


def test_a_quote_that_swallows_a_long_table_is_named_too():
    table = Path(with_cell([0], ['"a']))
    table.write_text(table.read_text() + "\nant/0.bmp,ant," * 20_000)
    with pytest.raises(Refused, match="line 2 opens a quote"):
        files_of(table)


@pytest.mark.parametrize("cell", ['"two\nlines"', '12" wide', '"a ""b"", c"'])
def test_proper_quotes_are_read(cell):
    assert len(files_of(with_cell([40], [cell]))) == 60


@pytest.mark.parametrize("value", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "#NV", "Err:502", "####"])
def test_a_spreadsheets_error_value_is_no_class(value):
    with pytest.raises(Refused, match=r"line 5: the label is .* error value"):
        files_of(with_cell([3], [value], 1))


@pytest.mark.parametrize("label", ["NA", "None", "#1"])
def test_a_class_may_be_named_like_a_missing_value(label, capsys):
    assert label in image_folder("photos", with_cell([3], [label], 1)).info["classes"]
    assert ("is taken as a class" in capsys.readouterr().err) == (label != "#1")


def test_labels_in_two_cases_are_merged_with_a_notice_or_kept_apart(capsys):
    table = with_cell([3, 4], ["Ant", "Ant"], 1)
    assert image_folder("photos", table).info["classes"] == ["ant", "bee"]
    assert "+data.case_sensitive=true:\n  ant, Ant" in capsys.readouterr().err
    apart = image_folder("photos", table, case_sensitive=True)
    assert apart.info["classes"] == ["Ant", "ant", "bee"] and capsys.readouterr().err == ""
    assert np.bincount(apart.splits["all"].dataset.labels).tolist() == [2, 28, 30]


# ---- Caches


def test_only_new_and_changed_images_are_decoded_again(monkeypatch):
    decoded, inspect = [], decoding.inspect
    monkeypatch.setattr(decoding, "inspect", lambda file: decoded.append(file) or inspect(file))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    photos.make("photos")
    counts = []
    for change in (
        lambda: None,
        lambda: None,
        lambda: photos.make("photos", each=1, seed=1),
        lambda: (
            shutil.copytree("photos", "copy", copy_function=shutil.copy),
            image_folder("copy"),
        ),
    ):
        decoded.clear()
        change()
        files_of()
        counts.append(len(decoded))
    assert counts == [60, 0, 2, 0]


DAMAGE = {
    "the data is gone": lambda file: file.suffix != ".json" and file.unlink(),
    "the notes are gone": lambda file: file.suffix == ".json" and file.unlink(),
    "all is empty": lambda file: file.write_bytes(b""),
    "all is cut short": lambda file: file.write_bytes(file.read_bytes()[:-9]),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "it cannot be made"])
def test_a_cache_that_is_half_gone_or_cannot_be_written_changes_no_result(damage, monkeypatch):
    text = pytest.importorskip("instep.data.text").text  # a fork may leave it out

    def read():
        return files_of(), text("story").splits["all"].dataset.tokens.tolist()

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    photos.make("photos")
    Path("story").write_text("a text of some length, " * 9)
    expected = read()
    if damage in DAMAGE:
        for file in [*cache_folder("text").iterdir(), *cache_folder("images").iterdir()]:
            DAMAGE[damage](file)
    else:
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("story").absolute()))
    assert read() == expected
