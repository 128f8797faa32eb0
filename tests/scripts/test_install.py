"""What `make install` does about llama.cpp, with the real pip and a mock index."""

import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from scripts.engine.__main__ import ensure
from scripts.engine.environment import Environment, InstallError
from tests.common import ROOT
from tests.scripts.machine import PINNED, installed, make_venv, write

CUDA_12 = ["libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12"]
NEW_GLIBC = f"needs glibc 2.99, and this system has {platform.libc_ver()[1]}"
MAKE = shutil.which("make")


@pytest.fixture
def folder(tmp_path):
    return make_venv(tmp_path / ".venv")


@pytest.fixture
def install(machine, index, folder, capfd):
    """Gives all that was printed, errors first, and leaves this run's requests in `index.asked`."""

    def run(flags=""):
        index.asked.clear()
        ensure(Environment(folder, f"{index.url}/whl"), flags, machine.root)
        return "".join(reversed(capfd.readouterr()))

    return run


def test_a_cpu_build_stays_until_the_machine_gains_a_gpu_and_a_toolkit(
    machine, index, folder, install
):
    assert "GPU" not in install()
    assert all(path.startswith("/simple/") for path in index.asked)
    assert "trim-llama.cmake" in installed(folder)["flags"]
    assert (install(), index.asked) == ("", [])

    machine.driver("12.4", "8.6")
    index.prebuilt("cu124", version="0.1.0")
    line = install().splitlines()[-1]
    assert line.startswith(f"The GPU is not used: no cu124 wheel of llama-cpp-python {PINNED} ")
    assert "nvcc was not found" in line
    assert (install(), index.asked) == (f"{line}\n", [])

    nvcc = machine.toolkit("12.4")
    assert "not used" not in install()
    assert (installed(folder)["gpu"], installed(folder)["nvcc"]) == (True, str(nvcc))
    machine.program("bin/nvidia-smi", "exit 9")
    assert (install(), index.asked) == ("", [])


def test_the_wheel_is_taken_with_the_toolkits_libraries(machine, index, folder, install):
    machine.driver("12.4", "8.6")
    machine.toolkit("12.4")
    for name in CUDA_12:
        write(machine.root / "usr/local/cuda/lib64" / name, "")
    index.prebuilt("cu124", needs=CUDA_12)
    install()
    assert installed(folder)["tag"] == "cu124"
    assert all(path.startswith("/whl/cu124/") for path in index.asked)


def test_a_driver_alone_is_enough_for_the_wheel(machine, index, folder, install):
    machine.driver("12.4", "8.6")
    index.prebuilt("cu124", needs=CUDA_12)
    index.package("nvidia-cuda-runtime-cu12", "12.9", f"nvidia/cuda_runtime/lib/{CUDA_12[0]}")
    index.package("nvidia-cublas-cu12", "12.9", *(f"nvidia/cublas/lib/{n}" for n in CUDA_12[1:]))
    install()
    assert installed(folder)["tag"] == "cu124"


@pytest.mark.parametrize(
    ("wheel", "cause"),
    [
        ({"needs": ["libcuda.so.1"]}, "does not import (libcuda.so.1: cannot open)"),
        ({"gpu": False}, "finds no GPU"),
        ({"cpu": "AVX512"}, "needs AVX512, which this CPU lacks"),
        ({"platform": f"manylinux_2_99_{platform.machine()}"}, NEW_GLIBC),
        ({"error": "libc.so.6: version `GLIBC_2.99' not found (required by ggml)"}, NEW_GLIBC),
    ],
)
def test_a_wheel_that_cannot_work_is_never_installed(machine, index, folder, install, wheel, cause):
    machine.driver("12.4", "8.6")
    index.prebuilt("cu124", **wheel)
    assert f"\nThe GPU is not used: the cu124 wheel {cause}; a build needs" in install()
    assert "tag" not in installed(folder)


def test_a_failed_build_leaves_the_cpu_and_is_tried_again_on_request(machine, folder, install):
    machine.driver("11.4", "8.6")
    machine.toolkit("11.4", remark="broken")
    line = next(line for line in install().splitlines() if line.startswith("The GPU is not used"))
    assert "the build failed" in line
    assert line.endswith(f"To try again, delete {folder / 'cmake-args'}.")
    assert not installed(folder)["gpu"]
    machine.toolkit("11.4")
    (folder / "cmake-args").unlink()
    install()
    assert installed(folder)["gpu"]


def test_a_build_that_cannot_be_installed_is_kept_and_the_cause_is_named(
    machine, index, folder, install, monkeypatch
):
    machine.driver("11.4", "8.6")
    machine.toolkit("11.4")
    with monkeypatch.context() as patch:
        patch.setenv("PIP_USER", "1")
        with pytest.raises(InstallError, match=r"kept as .*\.whl, cannot be installed .*--user"):
            install()
    assert not Environment(folder).has_pinned_version()
    install()
    assert (installed(folder)["gpu"], index.asked) == (True, [])


def test_the_real_package_is_tried_without_its_dependencies(tmp_path, folder):
    (tmp_path / "trial").mkdir()
    (tmp_path / "trial/llama_cpp").symlink_to(Path(sysconfig.get_path("purelib"), "llama_cpp"))
    fault = Environment(folder).fault(set(), tmp_path / "trial")
    assert fault is None or fault.startswith("finds no GPU")


def test_the_users_flags_are_obeyed_and_kept(machine, index, folder, install):
    machine.driver("12.4", "8.6")
    machine.toolkit("12.4", remark="broken")
    index.prebuilt("cu124")
    install("-DGGML_CUDA=off -DMINE=1")
    for flags in ("-DGGML_CUDA=off -DMINE=1", ""):
        assert (install(flags), index.asked) == ("", [])
    with pytest.raises(InstallError, match="the build failed"):
        install("-DGGML_CUDA=on")
    assert installed(folder)["flags"].endswith("trim-llama.cmake -DGGML_CUDA=off -DMINE=1")


def test_a_wheel_without_libmtmd_stays_and_each_run_says_so(machine, index, folder, install):
    machine.driver("12.4", "8.6")
    index.prebuilt("cu124", mtmd=False)
    said = install().splitlines(keepends=True)[-1]
    assert "serves only text" in said
    assert (install(), index.asked, installed(folder)["tag"]) == (said, [], "cu124")


@pytest.mark.skipif(not MAKE, reason="make is not installed")
def test_make_installs_for_the_gpu(machine, index, folder, monkeypatch):
    checkout = folder.parent
    for name in ("Makefile", "scripts", "constraints.txt", "pyproject.toml"):
        (checkout / name).symlink_to(ROOT / name)
    (folder / "installed").touch()
    machine.driver("12.4", "8.6")
    index.prebuilt("cu124")
    monkeypatch.setenv("LLAMA_WHEELS", f"{index.url}/whl")
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    subprocess.run([MAKE, "install"], cwd=checkout, check=True)
    assert installed(folder)["tag"] == "cu124"
