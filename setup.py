"""Builds the C++/CUDA extension through CMake. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        configure = [
            *("cmake", "-S", str(Path(__file__).parent), "-B", self.build_temp, "--fresh"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DRADIOFORMER_CUDA={os.environ.get('RADIOFORMER_CUDA', 'ON')}",
        ]
        build = ["cmake", "--build", self.build_temp, "--config", "Release", "--parallel", str(os.cpu_count() or 1)]
        if shutil.which("ninja"):
            configure.append("-GNinja")
        target.unlink(missing_ok=True)
        if shutil.which("cmake"):
            subprocess.run(configure, check=True)
            subprocess.run(build, check=True)
        if not target.exists():
            # setuptools leaves an optional extension out on this error. Any other failure stops the install.
            raise CompileError("no C++ toolchain: radioformer-fast will run on its reference backend")


setup(
    ext_modules=[Extension("radioformer_fast._C", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
