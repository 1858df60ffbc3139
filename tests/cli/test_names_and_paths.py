"""Any name and any path, in every command: control characters, narrow encodings, `~` and failed writes."""

import errno
import io
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from files import dense

import jqsim as jq
from jqsim.formats.tflite import signatures
from jqsim.formats.tflite.flatbuffer import pack
from jqsim.formats.tflite.signatures import Signature
from jqsim.text import printable

NAME = "кот\x1b[2J\n\r\x9b\u202e\u2028"
SHOWN = r"кот\x1b[2J\n\r\x9b\u202e\u2028"


def test_only_control_characters_are_spelled_out():
    assert printable(NAME) == printable(SHOWN) == SHOWN
    assert printable("猫\u3000é\\ \udcff\t\x7f") == "猫\u3000é\\ " + r"\udcff\t\x7f"


def write_model(folder):
    """A model on which targets differ. Its layer and its signature have the awkward name."""
    file = dense([4, 5, 1], (1, 0.25, 1))
    file.main["Tensors"][file.outputs[0]]["Name"] = NAME
    file.bytes()
    file.root["SignatureDefs"] = [signatures.to_table(Signature(NAME, 0, {NAME: 0}, {NAME: 0}), file.main)]
    Path(folder).mkdir()
    Path(folder, "m.tflite").write_bytes(pack(file.root))
    np.save(Path(folder, "x.npy"), np.zeros((2, 1), np.int8))
    np.save(Path(folder, "y.npy"), np.zeros(2))


COMMANDS = [
    (0, "inspect ~/m.tflite"),
    (0, "run ~/m.tflite ~/x.npy --tensor all"),
    (0, "run ~/m.tflite ~/x.npy --labels=~/y.npy --output=~/y.npz"),
    (1, "diff ~/m.tflite ~/x.npy --targets tflm litert-ref"),
    (0, "export ~/m.tflite ~/net.h ~/x.npy"),
    (0, "export ~/m.tflite ~/net.tosa"),
    (0, "vectors ~/m.tflite ~/x.npy --out=~/vectors"),
    (0, "init ~/project"),
    (2, "inspect ~/m.tflite --signature other"),
    (2, "inspect ~/x.npy"),
    (2, "run ~/m.tflite ~/m.tflite"),
    (2, "run ~/m.tflite ~/x.npy --raw"),
    (2, "diff ~/m.tflite ~/x.npy --observed=~/y.npy"),
    (2, "export ~/m.tflite ~/m.tflite"),
    (2, "export ~/m.tflite ~/missing/net.h"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "ascii"])
def test_every_command_shows_names_as_text_and_finds_the_home_folder(jqsim, tmp_path, monkeypatch, encoding):
    write_model(NAME)
    monkeypatch.setenv("HOME", str(tmp_path / NAME))
    for expected, command in COMMANDS:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
            status, _, error = jqsim(*command.split())
        text = terminal.buffer.getvalue().decode(encoding) + error
        assert (status, error.count("\n")) == (expected, expected == 2), (command, error)
        assert SHOWN[3:] in text and text.replace("\n", "").isprintable() and "[2J\n" not in text, command
    assert os.listdir() == [NAME]


def test_the_library_shows_names_as_text_and_finds_the_home_folder(jqsim, tmp_path, monkeypatch):
    write_model(NAME)
    monkeypatch.setenv("HOME", str(tmp_path / NAME))
    jq.save(jq.load("~/m.tflite"), Path("~/m.jqsim"))
    assert SHOWN in str(jq.load(Path(NAME, "m.jqsim")))
    jqsim("--version")
    assert warnings.formatwarning("a\x1b", UserWarning, "", 0) == "jqsim: warning: a\\x1b\n"


@pytest.mark.parametrize(
    ("path", "code", "advice"),
    [
        ("missing/a", None, "Make its folder first"),
        ("folder", None, "A folder has that name"),
        ("m.tflite/a", None, "A file is where a folder must be"),
        ("a" * 300, None, "Choose a shorter name"),
        ("a", errno.EACCES, "change its permissions"),
        ("a", errno.EROFS, "a disk that can be written"),
        ("a", errno.ENOSPC, "Make room"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_failed_write_gets_advice_that_fits(jqsim, monkeypatch, path, code, advice):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    model = jq.load(dense([4, 5, 1], (1, 0.25, 1)).save(Path("m.tflite")))
    np.save("x.npy", np.zeros((2, 1), np.int8))
    Path("folder.tflite").mkdir(), Path("folder.npz").mkdir()
    if code:
        monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(jq.Error, match=advice):
        jq.save(model, f"{path}.tflite")
    assert advice in jqsim("export", "m.tflite", f"{path}.tflite")[2]
    assert advice in jqsim("run", "m.tflite", "x.npy", "--output", f"{path}.npz")[2]
    assert len(os.listdir()) == 4
