"""Finding a chat template in the files in which publishers ship one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from proxy.core.errors import InputError
from proxy.support.files import read_json_values, read_text

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_chat_template(path: Path) -> str:
    """Give the Jinja source in a file, which is either that alone or JSON that holds it."""
    text = read_text(path)
    if path.suffix.lower() != ".json" and not _JSON_START.match(text):
        return text
    values = [value for _, value in read_json_values(path)]
    value = values[0] if len(values) == 1 else None
    config = value if isinstance(value, dict) else {"chat_template": value}
    if template := template_in(config):
        return template
    if names := _named(config.get("chat_template")):
        raise InputError(
            f"{path} has no chat template named tool_use or default, only {', '.join(names)}; "
            "save the one that you want as a Jinja file"
        )
    raise InputError(f"{path} holds no chat template; give the model's chat_template.jinja instead")


def template_in(config: Mapping[str, Any]) -> str | None:
    """A configuration may have several named templates. Then the one for tools is preferred."""
    template = config.get("chat_template_tool_use") or config.get("chat_template")
    if isinstance(template, str):
        return template
    named = _named(template)
    return named.get("tool_use") or named.get("default")


def _named(templates: object) -> dict[str, str]:
    """Transformers saves named templates as a list, and holds them as a mapping."""
    if isinstance(templates, list):
        entries = (entry for entry in templates if isinstance(entry, dict))
        templates = {str(entry.get("name")): entry.get("template") for entry in entries}
    pairs = templates.items() if isinstance(templates, dict) else ()
    return {name: text for name, text in pairs if isinstance(text, str) and text}
