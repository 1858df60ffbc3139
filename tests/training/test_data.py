"""Users' data files, as they are saved: each gives the clean file's result, or a message that says where and why."""

import gzip
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same
from PIL import Image

import jqsim as jq
from jqsim.formats.arrays import read_arrays
from jqsim.training.config import reading as config
from jqsim.training.config import schema
from jqsim.training.data import augment, load_data, splitting

VALUES = np.round(np.random.default_rng(0).normal(size=(24, 2)) * 3, 2)
LABELS = ["run"] * 8 + ["walk"] * 8 + ["idle"] * 8
CLEAN = "time,ax,ay,label\n" + "".join(
    f"{i},{a},{b},{y}\n" for i, ((a, b), y) in enumerate(zip(VALUES, LABELS, strict=True))
)
LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture
def load(tmp_path):
    def load(train, test=None, **keys):
        keys = {"train": train, "test": test or train, "normalize": "none", **keys}
        return load_data(config.validate(tmp_path / "c.toml", {"model": {"name": "mlp"}, "data": keys}))

    return load


@pytest.fixture
def csv(tmp_path, load):
    def csv(content, **keys):
        (tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("log.csv", **keys)

    return csv


def line(number, text):
    return "".join([*LINES[: number - 1], text + "\n", *LINES[number:]])


SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": ("Temp 20 °C\n" + CLEAN).encode("cp1252"),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "".join('"' + x[:-1].replace(",", '","').replace(".", ",") + '"\n' for x in LINES),
    "title": "Log of 3 May, kitchen,,\nrate,100,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n \n"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "columns by spaces": CLEAN.replace(",", "   "),
    "letter case": CLEAN.replace("label", "LABEL").replace("walk", "Walk", 3).replace("time", "Time (ms)"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "comments": "# " + "".join([*LINES[:5], "# paused\n", *LINES[5:]]),
    "two logs": "".join([*LINES[:9], LINES[0], *LINES[9:]]),
    "row numbers": "".join(f"{i or ''},{x}" for i, x in enumerate(LINES)),
    "minus signs": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_people_save_it(csv, name):
    data = csv(SAVED[name], window=4, stride=4)
    assert (data.classes, data.columns) == (("idle", "run", "walk"), ("ax", "ay"))
    assert_same(data.train.x[:], np.float32(VALUES).reshape(6, 4, 2))
    assert data.train.y.tolist() == [1, 1, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (line(4, "2,1.5,,run"), {}, "line 4: column 'ay' is empty"),
        (line(4, "2,1.5,nan,run"), {}, "line 4: column 'ay' holds 'nan'"),
        (line(4, "2,1.5,1e99,run"), {}, "line 4: column 'ay' holds"),
        (line(2, "s,g,g,-"), {}, "line 2: column 'ax' holds 'g'"),
        (line(4, "2,1,5,2,5,run"), {}, "line 4: it has 6 cell"),
        (line(25, "23,0.4"), {}, "line 25: it has 2 cell"),
        (line(4, '2,"1,5",2,run'), {}, "line 4: '1,5' has ','"),
        (line(4, '2,1.5,2,"run'), {}, "line 4: a quotation mark"),
        (line(4, "2,1.5,2,"), {}, "line 4: the label '' looks missing"),
        (line(4, "2,1.5,2,Walk."), {}, r"line 4: the label 'Walk\.' looks like 'walk'"),
        (line(4, "2,1.5,2,\x1b[32mrun\x1b[0m"), {}, "line 4: the label .* looks like 'run'"),
        (CLEAN + ",1,2,Total\n", {}, "line 26: the label 'Total'"),
        (line(1, "time,ax,AX,label"), {}, "line 1: two columns are named"),
        ("a;label\n1,250;x\n980;y\n", {}, "line 2: the ',' in '1,250' may mark decimals or group thousands"),
        ("a,label\n1,0.5\n2,1.5\n", {}, 'line 2: .*data.task = "regression"'),
        ("".join(LINES[1:]), {}, "no header above line 1"),
        (LINES[0], {}, "no rows under its header"),
        ("", {}, "is empty"),
        (b"\x01\0\x02", {}, "is not text"),
        ("a," * 2**20, {}, "line 1: it has more than"),
        (CLEAN, {"label": "lable"}, "Did you mean 'label'"),
        (CLEAN, {"classes": ["run", "walk"]}, "line 18: the label 'idle' is not in data.classes"),
        (CLEAN, {"window": 9}, "the longest has 8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_doubtful_csv_is_refused_with_its_line(csv, content, keys, message):
    with pytest.raises(jq.Error, match=rf"log\.csv.*{message}"):
        csv(content, **keys)


def test_csv_options(csv, load, tmp_path):
    data = csv("".join(LINES[1:]), header=False, columns=["3", "2"], label="4")
    assert_same(data.train.x[:], np.float32(VALUES[:, ::-1]))
    data = csv(CLEAN, task="regression", label="ay", columns=["ax"], window=3, stride=7, normalize="auto")
    assert_same(data.train.y.stored[data.train.y.index], np.float32(VALUES[2::7, 1:]))
    assert np.allclose([(rows[:].mean(), rows[:].std()) for rows in data.train], (0, 1), atol=1e-6)
    assert len(csv("who,a,label\n" + "p,1,x\n" * 3 + "q,1,x\n" * 3 + "q,1,y\n" * 2, group="who", window=2).train.x) == 3
    data = csv("a;label\n1,250;10\n980;2.0\n", decimal=",")
    assert (data.train.x[:].tolist(), data.train.y.tolist(), data.classes) == ([[1.25], [980]], [1, 0], ("2", "10"))
    for name, text in {"logs/up/1.csv": "a,b\n1,2\n", "logs/down/1.CSV": "B,A\n4,3\n", "logs/notes.txt": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    data = load("logs")
    assert (data.classes, data.train.x[:].tolist()) == (("down", "up"), [[4, 3], [2, 1]])


@pytest.mark.parametrize(
    "y", [[0, 2, 1], [1, 3, 2], [[1.0], [3.0], [2.0]], ["a", " C", "b"], np.eye(3)[[0, 2, 1]]], ids=str
)
def test_labels_in_an_array(tmp_path, load, y):
    np.savez(tmp_path / "d.npz", X=np.ones((3, 2)), y=y)
    assert load("d.npz").train.y.tolist() == [0, 2, 1]


def test_labels_from_1_stay_for_a_model_with_a_class_0(tmp_path, load):
    np.savez(tmp_path / "d.npz", x=np.ones((3, 2)), y=[1, 3, 2])
    assert [load("d.npz").for_outputs(count).test.y.tolist() for count in (3, 4)] == [[0, 2, 1], [1, 3, 2]]


def test_idx_files_plain_gzipped_and_cut_short(tmp_path, load):
    images, labels = b"\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\x00\xff\x33\x00", b"\0\0\x08\x01\0\0\0\x02\x07\x01"
    for name, content in {"x": images, "x.gz": gzip.compress(images), "y": labels}.items():
        (tmp_path / name).write_bytes(content)
    keys = {"train_labels": "y", "test_labels": "y", "normalize": "auto"}
    for x, y in load("x", "x.gz", **keys).splits.values():
        assert_same(x[:], np.float32([0, 1, 0.2, 0]).reshape(2, 1, 2, 1))
        assert y.tolist() == [7, 1]
    for content, message in [(images[:-1], "whole IDX"), (gzip.compress(images[:4] + b"\xff" * 12), "64 GiB")]:
        (tmp_path / "x").write_bytes(content)
        with pytest.raises(jq.Error, match=message):
            load("x", **keys)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_large_array_is_not_read_into_memory(tmp_path, load, save):
    x = np.asfortranarray(np.arange(2**23, dtype=np.float32).reshape(-1, 2**10) % 1021)
    with (tmp_path / "x").open("wb") as file:
        save(file, x) if save is np.save else save(file, x=x)
    tracemalloc.start()
    data = load("x", 0.1, task="autoencoder")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert_same(data.test.y[:5], x[data.test.x.index[:5]])


def test_archives_are_never_unpickled_nor_read_when_damaged(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(path := tmp_path / "flipped.npz", x=np.zeros(2**23, np.uint8))
    path.write_bytes(path.read_bytes().replace(bytes(999), bytes(998) + b"\1", 1))
    with zipfile.ZipFile(tmp_path / "claims.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    for name, message in {"objects": "unpickled", "flipped": "CRC", "claims": "size that its header"}.items():
        with pytest.raises(jq.Error, match=message):
            read_arrays(tmp_path / f"{name}.npz")


def test_a_folder_of_images(tmp_path, load):
    grey = np.arange(12, dtype=np.uint8).reshape(3, 4) * 20
    turned = Image.Exif()
    turned[0x0112] = 6
    for folder in ("p/Cat/more", "p/dog", "p/__MACOSX", "q/CAT"):
        (tmp_path / folder).mkdir(parents=True)
    for name, image, options in [
        ("p/Cat/a.PNG", Image.fromarray(grey), {}),
        ("p/Cat/b.png", Image.fromarray(grey).convert("RGBA"), {}),
        ("p/Cat/more/c.png", Image.fromarray(grey.astype(np.uint16) * 257), {}),
        ("p/dog/a.gif", Image.fromarray(grey).convert("P"), {}),
        ("p/dog/b.png", Image.fromarray(np.rot90(grey)), {"exif": turned}),
        ("q/CAT/a.bmp", Image.fromarray(grey).convert("RGB"), {}),
    ]:
        image.save(tmp_path / name, **options)
    for name in ("p/README.txt", "p/dog/Thumbs.db", "p/dog/._a.png", "p/__MACOSX/a.png"):
        (tmp_path / name).write_text("stray")
    data = load("p", "q", normalize="auto")
    assert (data.classes, data.train.y.tolist(), data.test.y.tolist()) == (("Cat", "dog"), [0, 0, 0, 1, 1], [0])
    assert_same(data.train.x[:], np.tile(grey[..., None] / np.float32(255), (5, 1, 1, 1)))
    assert "README.txt" in data.notes[0]

    Image.new("RGB", (4, 3), "red").save(last := tmp_path / "p/dog/z.png")
    assert_same(load("p", "q").test.x[:], np.float32(np.dstack([grey] * 3)[None]))
    for image, message in [(Image.new("L", (9, 9)), "is 9 x 9"), (Image.new("LA", (4, 3)), "has transparent")]:
        image.save(last)
        with pytest.raises(jq.Error, match=rf"z\.png {message}"):
            load("p")
    last.write_bytes(last.read_bytes()[:40])
    with pytest.raises(jq.Error, match=r"z\.png cannot be read"):
        load("p")
    last.unlink()
    assert load("p", image_size=[5, 2], colour=True).shape == (5, 2, 3)
    (tmp_path / "p/dog/loop").symlink_to(tmp_path / "p")
    with pytest.raises(jq.Error, match="folders deep"):
        load("p")


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0.05, 0.5))
def test_held_out_windows_share_no_line_with_training(window, stride, share):
    starts, classes = np.arange(0, 900, stride), np.arange(900) // 150 % 3
    kept, out = splitting.hold_out(starts, classes, share, window, "test")
    lines = [{*np.add.outer(part, np.arange(window)).ravel()} for part in (kept, out)]
    assert not lines[0] & lines[1] and {*classes[out]} == {*classes[kept]} == {0, 1, 2}
    assert abs(len(out) - share * len(starts)) <= 3


def test_the_three_splits_are_apart(tmp_path, load):
    np.savez(tmp_path / "d.npz", x=np.arange(100)[:, None], y=np.arange(100) % 2)
    parts = [split.x[:].ravel() for split in load("d.npz", 0.2, validation=0.1).splits.values()]
    assert ([*map(len, parts)], sorted(np.concatenate(parts))) == ([70, 10, 20], [*range(100)])


def test_augmentation():
    x, random = np.tile(np.float32([1, 2, 3, 4])[:, None], (99, 1, 1, 1)), np.random.default_rng(0)
    for keys, rows in [({"flip": True}, {(4, 3, 2, 1)}), ({"shift": 1}, {(1, 1, 2, 3), (2, 3, 4, 4)})]:
        found = augment.augmented(x, schema.AugmentSection(**keys), random)[0]
        assert {tuple(row.ravel()) for row in found} == rows | {(1, 2, 3, 4)}
    noisy, clean = augment.augmented(x, schema.AugmentSection(gain=0.2, noise=0.5), random)
    assert 0.3 < np.ptp(clean / x) <= 0.4 and 0.4 < (noisy - clean).std() < 0.6


def test_an_array_that_nothing_uses_is_not_read(tmp_path, load):
    np.savez(tmp_path / "d.npz", x=np.ones((3, 2)), y=[0, 2, 1], notes=np.array([{}]))  # Reading that one would fail.
    assert load("d.npz").train.y.tolist() == [0, 2, 1]
