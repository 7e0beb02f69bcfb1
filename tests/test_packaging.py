import json
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_every_package_is_listed():
    """A missing one works in an editable install, and is absent from the wheel."""
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setuptools["packages"])


def test_help_imports_nothing_heavy():
    script = "import sys, ef21, ef21.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "typer" in loaded
    assert not {"torch", "numpy", "grpc", "pydantic", "numba"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_learns_the_digits(tmp_path, source):
    """The new environment borrows this one's dependencies, but not its editable ef21."""
    requirement = f"git+{ROOT.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", requirement], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    subprocess.run([environment / "bin/ef21", "run", "--out", "run"], cwd=tmp_path, check=True)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["test_accuracy"] >= 0.95
    subprocess.run([environment / "bin/ef21", "report", "run"], cwd=tmp_path, check=True)
    assert list((packages / "ef21/common/kernels").rglob("*.nbi")), "the kernels were not cached"
