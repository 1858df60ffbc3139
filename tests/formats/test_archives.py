"""An archive is unpacked only as far as it is used, and within stated limits."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from files import classifier
from oracles import describe

import jqsim as jq
from jqsim.formats import arrays, native
from jqsim.formats.tflite import writer

LARGE = np.zeros(2**20, np.int8)


@pytest.fixture
def opened(monkeypatch):
    """The names of the members that have been opened for reading."""
    names, original = [], zipfile.ZipFile.open

    def recording(archive, member, mode="r", *args, **kwargs):
        if mode == "r":
            names.append(getattr(member, "filename", member).removesuffix(".npy"))
        return original(archive, member, mode, *args, **kwargs)

    monkeypatch.setattr(zipfile.ZipFile, "open", recording)
    return names


@pytest.fixture
def members(jqsim):
    """The arrays of m.tflite as a `.jqsim`."""
    return dict(np.load(io.BytesIO(native.write(jq.load(classifier().save(Path("m.tflite")))))))


def load(members):
    with Path("m.jqsim").open("wb") as file:
        arrays.write_npz(file, members, compress=True)
    return jq.load("m.jqsim")


def test_unused_members_of_a_model_are_neither_read_nor_counted(members, opened, monkeypatch):
    header = json.loads(members["model"].tobytes())
    idle = len(header["graph"]["tensors"])
    header["graph"]["tensors"].append({"name": "idle", "shape": [LARGE.size]})
    members["model"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    monkeypatch.setattr(native, "MOST_UNPACKED", LARGE.size)
    model = load(members | dict.fromkeys(["extra", "999/values", f"{idle}/values", f"{idle}/scale"], LARGE))
    assert sorted(opened) == sorted(members)
    assert describe(model) == describe(jq.load("m.tflite"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model", "64 MiB"),
        ("source", "1 GiB"),
        *((f"0/{part}", "damaged") for part in ("values", "scale", "zero_point")),
    ],
)
def test_a_member_past_its_limit_is_refused_unread(members, opened, monkeypatch, name, message):
    for limit in ("MOST_UNPACKED", "MOST_JSON"):
        monkeypatch.setattr(native, limit, LARGE.size)
    with pytest.raises(jq.Error, match=message):
        load(members | {name: LARGE})
    assert name not in opened


def test_the_commands_read_only_the_arrays_that_they_use(jqsim, members, opened):
    x = classifier().rows[0][:, 0]
    np.savez_compressed("a.npz", x=x, y=np.zeros(16), extra=LARGE, notes=np.array([{}]))
    assert jqsim("run", "m.tflite", "a.npz", "--labels", "a.npz")[0] == 0
    np.savez_compressed("b.npz", inputs=LARGE, outputs=np.zeros(5))
    assert "needs 16 row(s)" in jqsim("diff", "m.tflite", "a.npz", "--observed", "b.npz")[2]
    assert set(opened) == {"x", "y", "outputs"}


def test_a_header_is_not_unpacked_to_the_length_that_it_claims(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\2\0" + LARGE.size.to_bytes(4, "little") + LARGE.tobytes())
    with pytest.raises(jq.Error, match=f"expected {LARGE.size} bytes got {arrays.MOST_HEADER_BYTES - 12}"):
        arrays.read_arrays(path)


def test_attachments_past_the_limit_are_refused_unread(members, opened, monkeypatch):
    with zipfile.ZipFile("m.tflite", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", LARGE.tobytes())
    monkeypatch.setattr(writer, "MOST_ATTACHED", LARGE.size - 1)
    with pytest.raises(jq.Error, match="attached to the model unpack to over"):
        jq.save(jq.load("m.tflite"), "out.tflite")
    assert not opened
