import sys

import pytest

from ef21.__main__ import main


@pytest.fixture
def ef21(capsys, monkeypatch, tmp_path):
    """Run a command in this process, check its exit status, and return all that it printed."""
    monkeypatch.chdir(tmp_path)
    for name in ("EF21_SERVER", "EF21_TOKEN", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ef21", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = "".join(capsys.readouterr())
        assert ended.value.code == status, output
        return output

    return run
