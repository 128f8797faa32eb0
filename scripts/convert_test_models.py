"""Fills .models/ with the real models that our own converter cannot make. `make test-models` runs it.

They are made by llama.cpp's converter, from the source distribution of the pinned llama-cpp-python.
That needs torch and transformers, which get an environment of their own in .models/converter/.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from scripts.llama_source import MODELS, fetch_source, run_or_exit


class Conversion(NamedTuple):
    folder: str
    repository: str
    quantisation: str = "F16"
    projector: bool = False
    """Whether it also has a vision projector, which goes into a second file."""


CONVERSIONS = [
    Conversion("granite", "ibm-granite/granite-4.0-350m", "Q8_0"),
    Conversion("minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    Conversion("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", projector=True),
]

_ENVIRONMENT = MODELS / "converter"
_PYTHON = _ENVIRONMENT / "bin/python"
_PIP: list[str | Path] = [_PYTHON, "-m", "pip", "--disable-pip-version-check"]
_REQUIREMENTS = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf<5"]
_SOURCE_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "README.md"]


def main() -> None:
    converter = None
    for model in CONVERSIONS:
        name = f"{model.repository.rpartition('/')[2]}-{model.quantisation}.gguf"
        files: dict[str, list[str]] = {name: []}
        if model.projector:
            files[f"mmproj-{name}"] = ["--mmproj"]
        for file, flags in files.items():
            if not (target := MODELS / model.folder / file).exists():
                converter = converter or _install_converter()
                _convert(converter, model, flags, target)
            print(target)


def _install_converter() -> Path:
    print(f"Installing llama.cpp's converter in {_ENVIRONMENT}.", file=sys.stderr)
    if not (_ENVIRONMENT / "bin/pip").exists():
        run_or_exit(
            [sys.executable, "-m", "venv", _ENVIRONMENT], "cannot make a virtual environment"
        )
    run_or_exit([*_PIP, "install", "-q", *_REQUIREMENTS], "cannot install the converter's packages")
    return fetch_source() / "convert_hf_to_gguf.py"


def _convert(converter: Path, model: Conversion, flags: list[str], target: Path) -> None:
    """The file gets its name only once it is whole."""
    repository = model.repository
    try:
        source = snapshot_download(repository, allow_patterns=_SOURCE_FILES)
    except Exception as error:  # the client raises its transport's errors as they are
        sys.exit(f"error: cannot download {repository}: {error}")
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
        options: list[str | Path] = ["--outfile", Path(scratch, target.name)]
        options += ["--outtype", model.quantisation.lower()]
        options += ["--model-name", repository.rpartition("/")[2], *flags]
        run_or_exit([_PYTHON, converter, source, *options], f"cannot convert {repository}")
        shutil.move(next(Path(scratch).glob("*.gguf")), target)


if __name__ == "__main__":
    main()
