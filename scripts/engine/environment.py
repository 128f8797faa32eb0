"""What pip does for llama-cpp-python in one virtual environment."""

import hashlib
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.engine.hardware import Gpu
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


class KeptBuildError(InstallError):
    """A finished build could not be installed, through no fault of its own."""


def pinned_version() -> str:
    return _CONSTRAINTS.read_text().partition(f"\n{PACKAGE}==")[2].split()[0]


class Environment:
    """One virtual environment, and the ways to put llama-cpp-python into it and to check it.

    All lasting state is in `folder`. pip and the checks run as child processes, so that a build which
    crashes on import cannot take the installer with it.
    """

    def __init__(self, folder: Path, wheels: str = WHEELS) -> None:
        self.folder = folder
        self._python = str(folder / "bin/python")
        self._wheels = wheels.rstrip("/")

    @property
    def _packages(self) -> Path:
        return next(self.folder.glob("lib/python3*/site-packages"))

    def has_pinned_version(self) -> bool:
        return (self._packages / f"llama_cpp_python-{pinned_version()}.dist-info").is_dir()

    def has_libmtmd(self) -> bool:
        return any(self._packages.glob("llama_cpp/lib/*mtmd*"))

    def install_source(self, flags: str, nvcc: Path | None = None, *, again: bool = False) -> None:
        # pip reuses a wheel that it built before, whatever the flags were.
        options = ["--no-cache-dir"] * bool(flags) + ["--force-reinstall"] * (again or bool(flags))
        variables = _building(Build(flags, nvcc))
        self._pip("the build failed", "install", "--no-deps", *options, PACKAGE, env=variables)

    def install_checked(
        self, route: Wheel | Build, gpu: Gpu, cpu: set[str], homes: list[Path]
    ) -> None:
        """Replaces what is installed only when the new package is seen to find a GPU.

        `cpu` holds the CPU's instruction sets, and `homes` the folders of the CUDA toolkits.
        """
        # The system's temporary folder may be too small, or may forbid running code.
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            if isinstance(route, Wheel):
                name, wheel = f"the {route.tag} wheel", self._download(route, Path(scratch))
            else:
                wheel = self._build(route, repr((gpu, sorted(cpu))), Path(scratch))
                name = f"the build, which is kept as {wheel},"

            def install(*options: str | Path) -> None:
                try:
                    self._pip(
                        f"{name} cannot be installed", "install", "-q", "--no-deps", *options, wheel
                    )
                except InstallError as error:
                    raise error if isinstance(route, Wheel) else KeptBuildError(error) from None

            trial, links = Path(scratch, "trial"), []
            install("--target", trial)
            fault = self.fault(cpu, trial)
            if missing := re.search(r"libcu(?:dart|blas|blasLt)\.so\.(\d+)", fault or ""):
                links = self._cuda_libraries(int(missing[1]), homes)
                _link(links, trial)
                fault = self.fault(cpu, trial)
            if fault:
                raise InstallError(f"{name} {fault}")
            install("--force-reinstall")
            _link(links, self._packages)

    def fault(self, cpu: set[str], packages: Path | None = None) -> str | None:
        """Why the package cannot use a GPU. `packages` is searched before the environment."""
        variables = os.environ | {"PYTHONPATH": str(packages or "")}
        command = [self._python, "-P", str(_HERE / "probe.py")]
        done = subprocess.run(command, capture_output=True, errors="replace", env=variables)
        if done.returncode < 0:
            return f"crashes when it is loaded ({signal.strsignal(-done.returncode)})"
        if needed := re.search(r"GLIBC_([\d.]+)' not found", done.stderr):
            return _needs_glibc(needed[1])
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

    def _download(self, route: Wheel, scratch: Path) -> Path:
        version, log = pinned_version(), scratch / "pip.log"
        index = ("--index-url", f"{self._wheels}/{route.tag}", "--retries", "1", "--log", log)
        wanted = ("--no-deps", "--only-binary", ":all:", "--dest", scratch, f"{PACKAGE}=={version}")
        failure = f"no {route.tag} wheel of {PACKAGE} {version} could be downloaded"
        try:
            self._pip(failure, "download", *index, *wanted)
        except InstallError:
            # Only pip's log names the wheels that it has passed over.
            name = rf"-{re.escape(version)}-\S*?manylinux_(\d+)_(\d+)_{platform.machine()}"
            tag = f"are compatible.*{name}"
            if skipped := log.exists() and re.search(tag, log.read_text(errors="replace")):
                fault = _needs_glibc(".".join(skipped.groups()))
                raise InstallError(f"the {route.tag} wheel {fault}") from None
            raise
        return next(scratch.glob("*.whl"))

    def _build(self, route: Build, machine: str, scratch: Path) -> Path:
        """A build takes many minutes, so each is kept, and none is made twice for one `machine`."""
        key = hashlib.sha256(repr((pinned_version(), route, machine)).encode()).hexdigest()[:12]
        kept = self.folder / "builds" / key
        if not any(kept.glob("*.whl")):
            source = ("--no-deps", "--no-binary", PACKAGE, "--wheel-dir", scratch, PACKAGE)
            self._pip("the build failed", "wheel", "--no-cache-dir", *source, env=_building(route))
            kept.mkdir(parents=True, exist_ok=True)
            wheel = next(scratch.glob("*.whl"))
            wheel.rename(kept / wheel.name)
        return next(kept.glob("*.whl"))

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
        command = [*pip, *arguments, "-c", _CONSTRAINTS]
        done = subprocess.run(command, env=env, stderr=subprocess.PIPE, errors="replace")
        sys.stderr.write(done.stderr)
        if done.returncode:
            said = re.findall(r"(?m)^ERROR: (.+?)\.?$", done.stderr)
            raise InstallError(f"{failure} ({said[-1]})" if said else failure)


def _needs_glibc(version: str) -> str:
    name, own = platform.libc_ver()
    return f"needs glibc {version}, and this system has {own if name == 'glibc' else 'none'}"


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
