"""A file for LiteRT is checked under the target that fits the machine."""

import platform
from pathlib import Path

import numpy as np
import pytest
from cases import Trial

import jqsim as jq
from jqsim.training.report.summary import verdict
from jqsim.training.run import runtime_check
from jqsim.training.run.export import check_file


@pytest.mark.parametrize(
    ("system", "machine", "parts", "expected"),
    [
        ("Linux", "x86_64", [], "litert-xnnpack"),
        ("Windows", "AMD64", None, "litert-xnnpack"),
        ("Linux", "aarch64", ["0xd03"] * 4, "litert-cortex-a53"),
        ("Linux", "aarch64", ["0xd05", "0xd0b"], "litert-arm64"),
        ("Darwin", "arm64", None, "litert-arm64"),
        ("Windows", "ARM64", None, None),
        ("Linux", "riscv64", [], None),
    ],
)
def test_the_target_of_a_machine(monkeypatch, tmp_path, system, machine, parts, expected):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(runtime_check, "_CPU_INFO", path := tmp_path / "cpuinfo")
    if parts is not None:
        path.write_text("".join(f"processor\t: 0\nCPU part\t: {part}\n\n" for part in parts))
    assert runtime_check.litert_target_here() == expected


def test_a_file_for_another_processor(monkeypatch, tmp_path, runtimes_installed):
    trial, test = Trial("conv", "uint8", 3), tmp_path / "test.npz"
    model, x = jq.load(path := trial.save(tmp_path / "m.tflite"), "litert-cortex-a53"), trial.rows[0][:, 0]
    np.savez(test, inputs=x, outputs=model(x))
    assert (model(x) != jq.load(path, "litert-xnnpack")(x)).any()
    checked = check_file(model, path, test)["runtime"]
    assert (checked["differing"], checked["under"]) == (0, "litert-xnnpack@2.4")
    assert "own target was not run" in verdict(checked)
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert "no target fits" in verdict(check_file(model, path, test)["runtime"])


@pytest.mark.parametrize("target", ["tflm-single", "esp-nn", "cmsis-nn-tflm-single"])
def test_a_build_that_no_package_has_is_not_checked_on_another(target):
    assert (
        "no package" in runtime_check.check_on_runtime(jq.target(target).name, Path("m.tflite"), Path(), 0)["skipped"]
    )
