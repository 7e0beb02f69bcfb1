"""The examples, run as their readers would run them."""

import difflib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from cluster import assert_replicas_equal, read_summary
from safetensors.torch import load_file

from ef21.common.storage.tables import read_rows

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_two_digits_loops_differ_in_one_line_and_an_import():
    before, after = ((EXAMPLES / f"digits_{n}.py").read_text() for n in ("torch", "ef21"))
    changes = difflib.ndiff(before.splitlines(), after.splitlines())
    assert [line[0] for line in changes if line[0] in "+-" and line[1:].strip()] == ["+", "+"]


def test_the_digits_loop_learns_on_two_sites_what_it_learns_on_one(processes, tmp_path):
    plain = runpy.run_path(str(EXAMPLES / "digits_torch.py"))
    command = ("--", sys.executable, EXAMPLES / "digits_ef21.py")
    output = processes.ef21("run", "--out", "run", *command, settings={"workers": 2}).succeed()
    summary = read_summary(tmp_path / "run")
    assert (summary["status"], summary["rounds"]) == ("done", 450)
    assert_replicas_equal(summary)

    model, is_test = plain["model"], plain["is_test"]
    model.load_state_dict(load_file(tmp_path / "run/model.safetensors"))
    accuracy = (
        (model(plain["images"][is_test]).argmax(1) == plain["classes"][is_test]).float().mean()
    )
    assert re.findall(r"test accuracy ([\d.]+%)", output) == [f"{accuracy:.1%}"] * 2
    assert accuracy >= max(0.95, plain["correct"].float().mean() - 0.015)


@pytest.mark.slow
def test_lora_with_the_hugging_face_trainer_sends_the_adapters_alone(processes, tmp_path):
    pytest.importorskip("peft", reason="needs the examples extra")
    for name, sentence in {"a": "The owl {} sleeps by day.", "b": "Crate {} is shipped."}.items():
        (tmp_path / name).write_text(" ".join(sentence.format(n) for n in range(200)))
    script = (sys.executable, EXAMPLES / "lora.py", "a", "b", "--steps", 8, "--length", 16)
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = ("run", "--out", "run", "--", *script)
    processes.ef21(*run, settings={"workers": 2}, environment=quiet).succeed(seconds=280)

    summary = read_summary(tmp_path / "run")
    assert (summary["rounds"], summary["parameters"]) == (8, 6 * 8 * (768 + 2304))
    assert_replicas_equal(summary)
    for worker in summary["workers"]:
        assert worker["message_bytes_up"] + worker["message_bytes_down"] < 3e6
    rows = [row for row in read_rows(tmp_path / "run/metrics.csv") if row["worker"] == "pooled"]
    before, after = (float(row["value"]) for row in rows)
    assert after < before - 0.1

    saved = load_file(tmp_path / "run/model.safetensors")
    adapters = load_file(tmp_path / "adapters/site-1/adapter_model.safetensors")
    assert {name.replace(".default", "") for name in saved} == adapters.keys()
    for name, tensor in saved.items():
        assert torch.equal(tensor, adapters[name.replace(".default", "")])
