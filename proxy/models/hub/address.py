"""What people paste to name a model on the hub: a name, a page's URL or a file's."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, quote, unquote

from proxy.core.errors import ModelError
from proxy.models.files import is_gguf

_SITE = re.compile(r"(?i)hf://|(https?://)?(www\.)?(hf|huggingface)\.co(/|$)")
_LOCATION = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+?)(\.git)?"
    r"(@(?P<revision>refs/pr/\d+|[^/:]+))?"
    r"(/(?P<rest>.*?))?"
    r"((:|%3[Aa])(?P<tag>[\w.-]+))?/?"
)
_ROUTE = re.compile(
    r"(tree|blob|resolve|raw|blame|commits?)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<path>.*))?"
)
_NOT_MODELS = ("datasets", "spaces", "collections", "buckets", "papers", "docs", "blog")


@dataclass(frozen=True)
class Address:
    """A repository, and what was said about which of its files is wanted."""

    repository: str
    quantisation: str | None = None
    revision: str | None = None
    """None stands for the main branch."""
    path: str = ""
    """A file or a folder in the repository."""

    @property
    def names_gguf(self) -> bool:
        return is_gguf(self.path)

    def __str__(self) -> str:
        """The short spelling, which `parse_address` reads back if the path is a GGUF file's."""
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        path = f"/{quote(self.path)}" if self.path else ""
        quantisation = f":{self.quantisation}" if self.quantisation else ""
        return f"{self.repository}{revision}{path}{quantisation}"


def names_hub(text: str) -> bool:
    """Say whether the text begins with the hub's own address, so that it can mean nothing else."""
    return _after_site(text) is not None


def parse_address(text: str) -> Address | None:
    """Read a hub address. The result is None for text of any other shape."""
    after_site = _after_site(text)
    location, _, query = (after_site or text).partition("#")[0].partition("?")
    found = _LOCATION.fullmatch(location)
    if after_site is not None and (not found or location.partition("/")[0] in _NOT_MODELS):
        raise ModelError(f"{text} is not the page or the file of a model on the hub")
    if not found:
        return None
    revision, path = found["revision"], found["rest"] or ""
    if route := _ROUTE.fullmatch(path):
        revision, path = route["revision"], route["path"] or ""
    elif after_site is None:
        # Anything else without the hub's address is a mistyped local path.
        if is_gguf(found["repository"]) and not (path or found["tag"]):
            return None
        if path and not is_gguf(path):
            return None
    elif not is_gguf(path) and not text.lower().startswith("hf://"):
        path = ""  # another tab of the model's page, such as its discussions
    shown = parse_qs(query).get("show_file_info")
    return Address(
        found["repository"],
        None if (found["tag"] or "").lower() == "latest" else found["tag"],
        None if revision in (None, "main") else unquote(revision),
        shown[0] if shown else unquote(path).strip("/"),
    )


def _after_site(text: str) -> str | None:
    if site := _SITE.match(text):
        return text[site.end() :]
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    return text.removeprefix(f"{mirror}/") if mirror and text.startswith(f"{mirror}/") else None
