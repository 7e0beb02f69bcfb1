import pytest

from ef21.common.errors import InputError
from ef21.common.settings.choices import read_file

JOB = 'workers = 2\n\n[task]\nmodel = "cnn"\n\n[step]\nsize = 0.5\n'


@pytest.mark.parametrize("text", [JOB, "\ufeff" + JOB.replace("\n", "\r\n"), JOB.strip()])
def test_a_job_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "job.toml").write_bytes(text.encode())
    assert read_file(tmp_path / "job.toml") == {"workers": 2, "task.model": "cnn", "step.size": 0.5}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5", "0,5", "line 7.*decimal point"),
        ('"cnn"', "\u201ccnn\u201d", "line 4.*straight quotes"),
        ('"cnn"', "cnn", "line 4.*in quotes"),
        ("= 2", "=\u00a02", "line 1.*no-break"),
        ("0.5", "-1", "line 7: step.size = -1"),
        ("model", "Model", "line 4: unknown setting .* did you mean task.model"),
        ("0.5", "[" * 5000, "not valid TOML"),
        (JOB, "\n", "is empty"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_job_is_refused_with_its_line(tmp_path, old, new, message):
    (tmp_path / "job.toml").write_bytes(JOB.replace(old, new).encode())
    with pytest.raises(InputError, match=rf"job\.toml.*{message}"):
        read_file(tmp_path / "job.toml")
