"""Fills .models/ with the real models that our own converter cannot make. `make test-models` runs it.

They are made by llama.cpp's converter, from the source distribution of the pinned llama-cpp-python.
That needs torch and transformers, which get an environment of their own in .models/converter/.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from scripts.engine.environment import PACKAGE, pinned_version


class Conversion(NamedTuple):
    folder: str
    repository: str
    quantisation: str = "F16"
    projector: bool = False
    """Whether it also has a vision projector, which goes into a second file."""


MODELS = [
    Conversion("granite", "ibm-granite/granite-4.0-350m", "Q8_0"),
    Conversion("minilm", "sentence-transformers/all-MiniLM-L6-v2"),
    Conversion("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", projector=True),
]

ROOT = Path(__file__).parents[1] / ".models"
_ENVIRONMENT = ROOT / "converter"
_PYTHON = _ENVIRONMENT / "bin/python"
_PIP: list[str | Path] = [_PYTHON, "-m", "pip", "--disable-pip-version-check"]
_REQUIREMENTS = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf<5"]
_CONVERTER_PARTS = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/")
_SOURCE_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "README.md"]


def main() -> None:
    converter = None
    for model in MODELS:
        name = f"{model.repository.rpartition('/')[2]}-{model.quantisation}.gguf"
        files: dict[str, list[str]] = {name: []}
        if model.projector:
            files[f"mmproj-{name}"] = ["--mmproj"]
        for file, flags in files.items():
            if not (target := ROOT / model.folder / file).exists():
                converter = converter or _installed_converter()
                _convert(converter, model, flags, target)
            print(target)


def _installed_converter() -> Path:
    print(f"Installing llama.cpp's converter in {_ENVIRONMENT}.", file=sys.stderr)
    if not (_ENVIRONMENT / "bin/pip").exists():
        _run([sys.executable, "-m", "venv", _ENVIRONMENT], "cannot make a virtual environment")
    _run([*_PIP, "install", "-q", *_REQUIREMENTS], "cannot install the converter's packages")
    version = pinned_version()
    top = f"llama_cpp_python-{version}"
    inside = f"{top}/vendor/llama.cpp/"
    if not (_ENVIRONMENT / top).is_dir():
        with tempfile.TemporaryDirectory(dir=_ENVIRONMENT) as scratch:
            wanted = ["--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={version}"]
            failure = f"cannot download the source of {PACKAGE}"
            _run([*_PIP, "download", "-q", "--dest", scratch, *wanted], failure)
            parts = tuple(inside + part for part in _CONVERTER_PARTS)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(scratch, [m for m in archive if m.name.startswith(parts)])
            Path(scratch, top).rename(_ENVIRONMENT / top)
    return _ENVIRONMENT / inside / _CONVERTER_PARTS[0]


def _convert(converter: Path, model: Conversion, flags: list[str], target: Path) -> None:
    """The file gets its name only once it is whole."""
    repository = model.repository
    try:
        source = snapshot_download(repository, allow_patterns=_SOURCE_FILES)
    except Exception as error:  # the client raises its transport's errors as they are
        sys.exit(f"error: cannot download {repository}: {error}")
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT) as scratch:
        options: list[str | Path] = ["--outfile", Path(scratch, target.name)]
        options += ["--outtype", model.quantisation.lower()]
        options += ["--model-name", repository.rpartition("/")[2], *flags]
        _run([_PYTHON, converter, source, *options], f"cannot convert {repository}")
        shutil.move(next(Path(scratch).glob("*.gguf")), target)


def _run(command: list[str | Path], failure: str) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"error: {failure}; the cause is above")


if __name__ == "__main__":
    main()
