"""Runs a command so that llama.cpp, in it and in its children, finds stand-in GPUs."""

import argparse
import os
import sys

from scripts.stand_in.building import build


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def sizes(text: str) -> list[int]:
    return [positive(size) for size in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.stand_in", description=__doc__)
    parser.add_argument(
        "--mib", type=sizes, default=[4096], help="each device's memory, such as 8192,4096"
    )
    parser.add_argument("--threads", type=positive, default=1, help="each device's threads")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("a command is needed")
    if sys.platform != "linux":
        sys.exit("error: the stand-in GPU needs Linux")
    folder = build()
    environment = os.environ | {
        "LD_PRELOAD": f"{folder / 'preload.so'} {os.environ.get('LD_PRELOAD', '')}".strip(),
        "STAND_IN_SERVER": str(folder / "server"),
        "STAND_IN_MIB": " ".join(map(str, options.mib)),
        "STAND_IN_THREADS": str(options.threads),
        "GGML_RPC_NO_COMM": "1",  # or the servers would open a second port, which may be taken
    }
    try:
        os.execvpe(options.command[0], options.command, environment)
    except OSError as error:
        sys.exit(f"error: cannot run {options.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
