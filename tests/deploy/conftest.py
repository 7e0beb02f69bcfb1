import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The container's modules are scripts beside start.py, and the namespaces are the benchmarks'.
sys.path += map(str, (ROOT / "deploy" / "container", ROOT, Path(__file__).parent))


def docker(*arguments, check=True, **options):
    done = subprocess.run(
        ["docker", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert not (check and done.returncode), done.stdout
    return done.stdout


class Project:
    """One Compose project in a copy of the repository."""

    docker = staticmethod(docker)

    def __init__(self, clone, name, files, variables):
        self.clone = clone
        self.variables = variables
        self._options = ["--ansi", "never", "-p", name, *(f"--file={file}" for file in files)]

    def __call__(self, *arguments, check=True):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("EF21_")}
        environment |= {key: str(value) for key, value in self.variables.items()}
        command = ("compose", *self._options, *arguments)
        return docker(*command, check=check, cwd=self.clone, env=environment)

    def containers(self):
        found = json.loads(docker("inspect", *self("ps", "--all", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}

    def wait(self):
        """Each service's exit status, once all have ended."""
        docker("wait", *self("ps", "--all", "--quiet").split())
        return {name: each["State"]["ExitCode"] for name, each in self.containers().items()}


@pytest.fixture(scope="session")
def engine():
    if not shutil.which("docker"):
        pytest.skip("Docker is not installed")
    for command, missing in (("info", "engine answers"), ("compose version", "Compose plugin")):
        if subprocess.run(["docker", *command.split()], capture_output=True).returncode:
            pytest.skip(f"no Docker {missing}")


@pytest.fixture
def clone(engine):
    """What a fresh clone holds, owned by an ordinary user."""
    with tempfile.TemporaryDirectory(prefix="ef21-clone-") as parent:
        folder = Path(parent, "ef21")
        left_out = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", "runs")
        shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", "1234:1234", parent], check=True)
        yield folder


@pytest.fixture
def compose(clone):
    projects = []

    def project(*files, **variables):
        name = f"ef21-test-{os.getpid()}-{len(projects)}"
        projects.append(Project(clone, name, files, variables))
        return projects[-1]

    yield project
    for each in projects:
        each("down", "--volumes", "--timeout", "0", check=False)
