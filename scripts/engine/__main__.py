"""Gives the virtual environment the best llama.cpp for this machine, if it does not have it yet."""

import os
import sys
from pathlib import Path

from scripts.engine.environment import WHEELS, Environment, InstallError, KeptBuildError
from scripts.engine.hardware import Gpu, Nvidia, Unusable, cpu_flags, find_gpu, toolkits
from scripts.engine.routes import Unavailable, Wheel, routes

_ON_GPU = "on the GPU"
_WAIT = "about 5 minutes on two cores, less on more, longer with CUDA. It is done once."


def ensure(environment: Environment, given: str, root: Path) -> None:
    """`given` is the user's CMAKE_ARGS, and `root` the top of the file system."""
    _ensure_llama(environment, given, root)
    if not environment.has_libmtmd():
        _say("This llama.cpp has no libmtmd, so it serves only text.")


def _ensure_llama(environment: Environment, given: str, root: Path) -> None:
    """Two files remember the outcome in the environment's folder.

    `cmake-args` holds the user's flags, and is empty if there are none.
    `gpu` says that the GPU is in use, or else holds the GPU that was tried and why it failed.
    """
    flags_file, gpu_file = environment.folder / "cmake-args", environment.folder / "gpu"
    kept = flags_file.read_text() if flags_file.exists() else None
    current = kept is not None and environment.has_pinned_version()
    if flags := given or kept:
        if not current or flags != kept:
            _build_as_told(environment, flags, root)
            flags_file.write_text(flags)
        return
    outcome = gpu_file.read_text() if current and gpu_file.exists() else ""
    if outcome == _ON_GPU:
        return
    gpu = find_gpu(root)
    if current and not gpu:
        return
    tried, _, causes = outcome.partition("\n")
    if not gpu:
        causes = ""
    elif tried != repr(gpu):
        causes = _install_for(environment, gpu, root)
    if causes:
        again = "" if isinstance(gpu, Unusable) else f" To try again, delete {flags_file}."
        _say(f"The GPU is not used: {causes}.{again}")
    if not current and (causes or not gpu):
        _build_for_cpu(environment)
    gpu_file.write_text(_ON_GPU if gpu and not causes else f"{gpu!r}\n{causes}")
    flags_file.write_text("")


def _build_as_told(environment: Environment, flags: str, root: Path) -> None:
    _say(f"Building llama.cpp with CMAKE_ARGS={flags}: {_WAIT}")
    found = toolkits(root) if "GGML_CUDA" in flags and "CUDACXX" not in os.environ else ()
    environment.install_source(flags, found[0].nvcc if found else None)


def _build_for_cpu(environment: Environment) -> None:
    installed = environment.has_pinned_version()
    # What is there may be a build for a GPU that has gone, which cannot be loaded.
    if not installed or ".so" in (environment.fault(set()) or ""):
        _say(f"Building llama.cpp for the CPU: {_WAIT}")
        environment.install_source("", again=installed)


def _install_for(environment: Environment, gpu: Gpu, root: Path) -> str:
    """Returns why each route failed, or nothing when one succeeded."""
    if isinstance(gpu, Unusable):
        return gpu.cause
    cpu, causes = cpu_flags(root), []
    if environment.has_pinned_version() and not environment.fault(cpu):
        return ""
    found = gpu.toolkits if isinstance(gpu, Nvidia) else ()
    homes = [toolkit.nvcc.resolve().parents[1] for toolkit in found]
    for route in routes(gpu):
        if isinstance(route, Unavailable):
            causes.append(route.cause)
            continue
        if isinstance(route, Wheel):
            _say(f"Getting the prebuilt llama.cpp for {gpu.name} ({route.tag}).")
        else:
            _say(f"Building llama.cpp for {gpu.name}: {_WAIT}")
        try:
            environment.install_checked(route, gpu, cpu, homes)
        except KeptBuildError:
            raise  # whatever stopped it would stop a build for the CPU too, or else will pass
        except InstallError as error:
            causes.append(str(error))
        else:
            _say(f"llama.cpp is installed for {gpu.name}.")
            return ""
    return "; ".join(causes)


def _say(line: str) -> None:
    print(line, flush=True)


def main() -> None:
    environment = Environment(Path(sys.prefix), os.environ.get("LLAMA_WHEELS") or WHEELS)
    try:
        ensure(environment, os.environ.get("CMAKE_ARGS", ""), Path("/"))
    except InstallError as error:
        sys.exit(f"error: llama.cpp cannot be installed: {error}; pip's output is above")


if __name__ == "__main__":
    main()
