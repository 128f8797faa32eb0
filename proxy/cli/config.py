"""The file of `serve --config`. Its keys are the flags' names, and are checked as the flags are."""

import difflib
import json
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args

from pydantic import Field, TypeAdapter, ValidationError

from proxy.cli.options import SETTINGS, Flags
from proxy.core.errors import InputError, ProxyError
from proxy.core.settings import NO_PROJECTOR, ModelSettings
from proxy.runtime.spec import check_files
from proxy.support.files import read_text

_log = logging.getLogger("proxy")
_FLAG_TYPES = {
    key: Annotated[setting.kind, Field(ge=setting.flag.min, le=setting.flag.max)]
    for key, setting in SETTINGS.items()
}
_SERVER_FLAGS = {key for key, setting in SETTINGS.items() if setting.is_server_wide}
_MAY_BE_PATHS = ("model", "draft_model", "mmproj", "format")
"""The keys that take a path although their type is text."""
_TABLE_TYPES = {
    "model": Annotated[str, Field(min_length=1)],
    "aliases": Annotated[list[str], Field()],
}
_VARIABLE = re.compile(
    r"\$\{(?:env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*)|(?P<unknown>[^}]*))\}"
    r"|\$(?P<bare>[A-Za-z_]\w*)",
    re.ASCII,
)


@dataclass(frozen=True)
class ModelEntry:
    """One model to serve. `where` is its table in the file, for an error's message."""

    model: str | None
    name: str | None = None
    aliases: tuple[str, ...] = ()
    flags: Flags = field(default_factory=dict)
    where: str = ""


def read_config(path: Path) -> tuple[Flags, list[ModelEntry]]:
    """Read the file's top-level keys, and its `[models.NAME]` tables in their order."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    if not document:
        raise InputError(f"{path}: the file has no settings and no models")
    return _Reader(path).read(document)


class _Reader:
    """Checks the keys and values of one file, and locates its paths."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder = path.expanduser().absolute().parent

    def read(self, document: dict[str, Any]) -> tuple[Flags, list[ModelEntry]]:
        tables = document.pop("models", {})
        if not isinstance(tables, dict):
            self._refuse("models", "give each model a table of its own, such as [models.small]")
        flags = self._values(document, _FLAG_TYPES, "")
        return flags, [self._entry(name, table) for name, table in tables.items()]

    def _entry(self, name: str, table: object) -> ModelEntry:
        where = f"models.{_as_key(name)}"
        if not isinstance(table, dict):
            self._refuse(where, f'it must be a table: [{where}], and below that model = "..."')
        if not name.strip():
            self._refuse(where, "a model needs a name")
        own = {key: kind for key, kind in _FLAG_TYPES.items() if key not in _SERVER_FLAGS}
        flags = self._values(table, own | _TABLE_TYPES, f"{where}.")
        model = flags.pop("model", None) or self._beside_file(name)
        aliases = tuple(flags.pop("aliases", ()))
        return ModelEntry(model, name, aliases, flags, f"{self._path}: {where}")

    def _values(self, table: dict[str, Any], types: Mapping[str, Any], prefix: str) -> Flags:
        values: Flags = {}
        for key, value in table.items():
            name, where = key.replace("-", "_"), prefix + _as_key(key)
            if name not in types:
                self._refuse(where, _advice(name, value, types, in_table=bool(prefix)))
            if name in values:
                self._refuse(where, "it is given twice")
            values[name] = self._check(name, value, types[name], where)
        return values

    def _check(self, name: str, value: object, kind: Any, where: str) -> object:
        bare = get_args(kind)[0]
        allowed = (bare, *get_args(bare))
        if isinstance(value, str) and list[str] in allowed:
            value = [value]
        if name == "tensor_split" and isinstance(value, list):
            value = ",".join(map(str, value))
        if name == "expert_cache" and isinstance(value, int | float):
            value = str(value)
        if names_file := Path in allowed:
            kind = str
        is_path, is_secret = names_file or name in _MAY_BE_PATHS, name.endswith("key")
        try:
            filled = value
            if name != "system":  # a prompt may well quote code that has `${name}` in it
                filled = self._fill_in_value(value, is_path=is_path, is_secret=is_secret)
            if name == "split_mode" and filled == "row":
                # Stored files may have this mode, which llama.cpp has dropped. It acted as "layer".
                _log.warning('%s: %s: "row" is read as "layer"; write that', self._path, where)
                return "layer"
            # A variable always holds text, even where it stands for a number.
            checked = TypeAdapter(kind).validate_python(filled, strict=filled == value)
        except InputError as error:
            self._refuse(where, str(error))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].replace("Input", "it", 1)
            self._refuse(where, problem if is_secret else f"{problem}, not {value!r:.80}")
        if names_file:
            checked = self._locate(checked)
        elif name == "mmproj" and checked not in ("", NO_PROJECTOR):
            checked = str(self._locate(checked))
        elif name in ("model", "draft_model") or (name == "format" and checked.endswith(".lark")):
            checked = self._beside_file(checked)
        if name in ("format", "chat_template"):
            try:
                check_files(ModelSettings(**{name: checked}))
            except ProxyError as error:
                self._refuse(where, str(error))
        return checked

    def _fill_in_value(self, value: object, *, is_path: bool, is_secret: bool) -> object:
        """A path that exists as it is written has no variables, unless it begins as `$HOME/a` does."""
        if isinstance(value, list):
            return [
                self._fill_in_value(each, is_path=is_path, is_secret=is_secret) for each in value
            ]
        if not isinstance(value, str):
            return value
        if is_path and self._is_there(value) and not _begins_with_set_variable(value):
            return value
        return _fill_in(value, is_path=is_path, is_secret=is_secret)

    def _beside_file(self, text: str) -> str:
        """A name as it is, but a relative path from the file's folder."""
        is_path = self._is_there(text) or text.startswith(("./", "../"))
        return str(self._locate(text)) if is_path else text

    def _is_there(self, text: str) -> bool:
        """Whether this is the path of something, with or without a `:QUANTISATION`."""
        paths = filter(None, (text, text.rpartition(":")[0]))
        return any(os.path.lexists(self._locate(path)) for path in paths)

    def _locate(self, path: str) -> Path:
        return self._folder / os.path.expanduser(path)  # noqa: PTH111 - it never raises

    def _refuse(self, where: str, why: str) -> NoReturn:
        raise InputError(f"{self._path}: {where}: {why}")


def _advice(name: str, value: object, types: Mapping[str, Any], *, in_table: bool) -> str:
    if in_table and name in _SERVER_FLAGS:
        return "it holds for the whole server, so put it above the first table"
    if in_table and isinstance(value, dict):
        return 'unknown table; a name with a dot in it needs quotes, as in [models."qwen3.5"]'
    if not in_table and name in _TABLE_TYPES:
        return "it belongs in a model's table, such as [models.small]"
    close = difflib.get_close_matches(
        name.lower(), [*types, *([] if in_table else ["models"])], n=1
    )
    if close:
        return f"unknown key; did you mean {close[0].replace('_', '-')}?"
    return "unknown key; the keys are the flags that `toolcall-proxy serve --help` lists"


def _as_key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _fill_in(text: str, *, is_path: bool, is_secret: bool) -> str:
    """Replace the environment variables in `text`. An empty one is an error, as is an unset one.

    Keys and file names have dollar signs of their own, as in `pa$$word`, and no escape is needed for
    them. So `$NAME` without braces is a variable only if it is set, or is written in capitals. Outside
    a path it must also be the whole value. What is filled in is not searched again.
    """

    def value(found: re.Match[str]) -> str:
        name = found["name"] or found["bare"]
        looks_meant = (name.isupper() or name in os.environ) and (is_path or found[0] == text)
        if found["bare"] and not looks_meant:
            return found[0]
        if found["unknown"]:
            raise InputError("write a variable as ${NAME} or ${NAME:-default}")
        if (filled := os.environ.get(name) or found["default"]) is not None:
            return filled
        # What looks like a bare variable may be the secret itself.
        which = "that it names" if is_secret and found["bare"] else name
        raise InputError(f"the variable {which} is not set, or is empty")

    return _VARIABLE.sub(value, text)


def _begins_with_set_variable(text: str) -> bool:
    found = _VARIABLE.match(text)
    return found is not None and (found["name"] or found["bare"]) in os.environ
