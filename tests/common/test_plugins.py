import sys
from pathlib import Path

import pytest

import ef21
from ef21.common import plugins

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin.py"


def test_the_example_trains_with_its_own_method_and_compressor():
    settings = {
        "rounds": 60,
        "method": {"name": "ef21-sgdm-clipped", "uplink": "layer-topk:0.1", "value_bits": 32},
        "task.model": "logistic",
    }
    summary = ef21.simulate(settings, plugins=[EXAMPLE]).summary
    assert summary.test_accuracy > 0.8
    # A tenth of the 640 weights, and one of the ten biases.
    assert summary.paper_bits_up == 60 * 32 * 65


def test_a_file_runs_once_and_shadows_no_module(tmp_path, capsys):
    path = tmp_path / "random.py"
    path.write_text("print('ran')")
    plugins.load([path, tmp_path / ".." / tmp_path.name / "random.py"])
    assert capsys.readouterr().out == "ran\n"
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("mine.py", None, "mine.py is not a file"),
        ("mine.txt", "", "ending in .py"),
        ("mine.py", "x = 1\ndef (", "failed at line 2: invalid syntax"),
        ("mine.py", "import json\n\njson.loads('')", "failed at line 3: JSONDecodeError"),
        ("mine.py", "raise SystemExit(0)", "failed at line 1: SystemExit"),
        ("mine.py", "from ef21.common import methods\nmethods.register('x')(int)", "2: the method"),
    ],
)
def test_a_broken_plugin_is_named_with_its_line(tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(ef21.InputError, match=cause):
        plugins.load([tmp_path / name])
