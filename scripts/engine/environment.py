"""What pip does for llama-cpp-python in one virtual environment."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

from scripts.engine.routes import Build, Wheel

PACKAGE = "llama-cpp-python"
WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"

_HERE = Path(__file__).parent
_CONSTRAINTS = _HERE.parents[1] / "constraints.txt"
_TRIM = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_HERE.parent}/trim-llama.cmake"]
_CPU_FLAGS = {
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512f",
    "AVX512_VBMI": "avx512vbmi",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
    "AMX_INT8": "amx_int8",
}


class InstallError(Exception):
    """An installation failed. The message is the cause, in one line."""


def pinned_version() -> str:
    return _CONSTRAINTS.read_text().partition(f"\n{PACKAGE}==")[2].split()[0]


class Environment:
    """One virtual environment, and the ways to put llama-cpp-python into it and to check it.

    All lasting state is in `folder`. pip and the checks run as child processes, so that a build which
    crashes on import cannot take the installer with it.
    """

    def __init__(self, folder: Path, wheels: str = WHEELS) -> None:
        self.folder = folder
        self.is_new = False
        """Whether this object has installed a package that cannot have come from pip's cache."""
        self._python = str(folder / "bin/python")
        self._wheels = wheels.rstrip("/")

    @property
    def _packages(self) -> Path:
        return next(self.folder.glob("lib/python3*/site-packages"))

    def has_pinned_version(self) -> bool:
        return (self._packages / f"llama_cpp_python-{pinned_version()}.dist-info").is_dir()

    def has_libmtmd(self) -> bool:
        return any(self._packages.glob("llama_cpp/lib/*mtmd*"))

    def forget_cached_builds(self) -> None:
        """This fails, harmlessly, where pip's cache is turned off."""
        wheels = f"llama_cpp_python-{pinned_version()}-"
        subprocess.run([self._python, "-m", "pip", "cache", "remove", wheels], capture_output=True)

    def install_source(self, flags: str, nvcc: Path | None = None, *, again: bool = False) -> None:
        # pip reuses a wheel that it built before, whatever the flags were.
        options = ["--no-cache-dir"] * bool(flags) + ["--force-reinstall"] * (again or bool(flags))
        variables = _building(Build(flags, nvcc))
        self._pip("the build failed", "install", "--no-deps", *options, PACKAGE, env=variables)
        self.is_new = bool(flags)

    def install_checked(self, route: Wheel | Build, cpu: set[str], homes: list[Path]) -> None:
        """Replaces what is installed only when the new package is seen to find a GPU.

        `cpu` holds the CPU's instruction sets, and `homes` the folders of the CUDA toolkits.
        """
        name = f"the {route.tag} wheel" if isinstance(route, Wheel) else "the build"
        # The system's temporary folder may be too small, or may forbid running code.
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            wheel, trial, links = self._fetch(route, Path(scratch)), Path(scratch, "trial"), []
            self._pip(f"{name} cannot be installed", "install", "-q", "--target", trial, wheel)
            fault = self.fault(cpu, trial)
            if missing := re.search(r"libcu(?:dart|blas|blasLt)\.so\.(\d+)", fault or ""):
                links = self._cuda_libraries(int(missing[1]), homes)
                _link(links, trial)
                fault = self.fault(cpu, trial)
            if fault:
                raise InstallError(f"{name} {fault}")
            forced = ("--no-deps", "--force-reinstall")
            self._pip(f"{name} cannot be installed", "install", "-q", *forced, wheel)
            _link(links, self._packages)
            self.is_new = True

    def fault(self, cpu: set[str], packages: Path | None = None) -> str | None:
        """Why the package cannot use a GPU. `packages` is searched before the environment."""
        variables = os.environ | {"PYTHONPATH": str(packages or "")}
        command = [self._python, "-P", str(_HERE / "probe.py")]
        done = subprocess.run(command, capture_output=True, errors="replace", env=variables)
        if done.returncode < 0:
            return f"crashes when it is loaded ({signal.strsignal(-done.returncode)})"
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].rpartition("': ")[2]
            return f"does not import ({cause})"
        for name, flag in _CPU_FLAGS.items():
            if cpu and flag not in cpu and f" {name} = 1" in done.stdout:
                return f"needs {name}, which this CPU lacks"
        if done.stdout.split()[-1] != "True":
            said = done.stderr.strip().partition("\n")[0]
            return f"finds no GPU ({said})" if said else "finds no GPU"
        return None

    def _fetch(self, route: Wheel | Build, folder: Path) -> Path:
        if isinstance(route, Wheel):
            failure = f"no {route.tag} wheel of {PACKAGE} {pinned_version()} could be downloaded"
            index = ("--index-url", f"{self._wheels}/{route.tag}", "--retries", "1")
            wanted = ("--no-deps", "--only-binary", ":all:", "--dest", folder)
            self._pip(failure, "download", *index, *wanted, f"{PACKAGE}=={pinned_version()}")
        else:
            source = ("--no-deps", "--no-binary", PACKAGE, "--wheel-dir", folder, PACKAGE)
            self._pip("the build failed", "wheel", "--no-cache-dir", *source, env=_building(route))
        return next(folder.glob("*.whl"))

    def _cuda_libraries(self, major: int, homes: list[Path]) -> list[Path]:
        """The CUDA runtime and cuBLAS: a toolkit's if there is one, or else NVIDIA's packages."""
        names = [f"libcudart.so.{'11.0' if major == 11 else major}"]
        names += [f"libcublas.so.{major}", f"libcublasLt.so.{major}"]
        for home in homes:
            if all((home / "lib64" / name).exists() for name in names):
                return [home / "lib64" / name for name in names]
        suffix = f"-cu{major}" if major < 13 else ""
        wanted = [f"nvidia-{part}{suffix}=={major}.*" for part in ("cuda-runtime", "cublas")]
        failure = f"NVIDIA's CUDA {major} libraries could not be downloaded"
        self._pip(failure, "install", "--no-deps", "--only-binary", ":all:", *wanted)
        return [path for name in names for path in self._packages.glob(f"nvidia/*/lib/{name}")]

    def _pip(self, failure: str, *arguments: str | Path, env: dict[str, str] | None = None) -> None:
        pip = [self._python, "-m", "pip", "--disable-pip-version-check"]
        if subprocess.run([*pip, *arguments, "-c", _CONSTRAINTS], env=env).returncode:
            raise InstallError(failure)


def _building(build: Build) -> dict[str, str]:
    """The variables for a build. The given flags come last, so they win."""
    variables = os.environ | {"CMAKE_ARGS": f"{shlex.join(_TRIM)} {build.flags}"}
    return variables | ({"CUDACXX": str(build.nvcc)} if build.nvcc else {})


def _link(libraries: list[Path], packages: Path) -> None:
    """llama.cpp's libraries look in their own folder for those that they need."""
    for library in libraries:
        link = packages / "llama_cpp/lib" / library.name
        link.unlink(missing_ok=True)
        link.symlink_to(library)
