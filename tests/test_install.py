"""Installs from git and from a source archive, and runs the result outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.host_only, pytest.mark.slow]

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-requires-python"]
# The build's own cmake and ninja, as an isolated build would have them.
ENVIRONMENT = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}


@pytest.fixture
def checkout(tmp_path):
    """A repository of the working tree, without what git ignores."""
    copy = tmp_path / "checkout"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.so", "*.egg-info", "__pycache__")
    )
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True)
    return copy


def run_demo(site_directory, model="guided"):
    """Returns the demo's output. -S skips .pth files, and with them the editable install."""
    path = os.pathsep.join([str(site_directory), *(entry for entry in sys.path if "-packages" in entry)])
    command = [sys.executable, "-S", "-m", "radioformer_fast", "demo", "--model", model, "--device", "cpu"]
    process = subprocess.run(
        command, cwd=site_directory.parent, env=os.environ | {"PYTHONPATH": path}, text=True, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


def test_git_install_without_a_compiler_uses_the_reference_backend(checkout, tmp_path):
    command = [*PIP, "install", *OFFLINE, "--target", tmp_path / "site", f"git+{checkout.as_uri()}"]
    subprocess.run(command, check=True, env=ENVIRONMENT | {"CXX": str(tmp_path / "no-compiler")})
    output_text = run_demo(tmp_path / "site", "paper")
    assert "running on its slow reference backend: the C++ extension was not built" in output_text
    assert "on the reference backend" in output_text


def test_wheel_from_the_source_archive_uses_the_cpu_backend(checkout, tmp_path):
    build = "from setuptools import build_meta; build_meta.build_sdist('..')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    command = [*PIP, "wheel", *OFFLINE, "-w", tmp_path, *tmp_path.glob("*.tar.gz")]
    subprocess.run(command, check=True, env=ENVIRONMENT | {"RADIOFORMER_CUDA": "OFF"})
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name.split("/")[0] for name in wheel.namelist() if "-info/" not in name} == {"radioformer_fast"}
        assert "radioformer_fast/kernels/gpu/tiles.json" in wheel.namelist()
        assert "radioformer_fast/survey/writers/page.html" in wheel.namelist()
    assert "on the cpu backend" in run_demo(tmp_path / "site")
