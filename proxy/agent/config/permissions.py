"""Which tools a configuration turns off, and which it wants asked about, in each client's words.

A rule can only restrict: what a client would run without asking, `run` may still ask about.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from proxy.agent.config.entry import ServerEntry
from proxy.agent.config.reading import value_at
from proxy.core.errors import InputError
from proxy.support.files import matches_wildcards

Effect = Literal["allow", "ask", "deny"]
_EFFECTS: tuple[Effect, ...] = get_args(Effect)
_SYNONYMS: dict[str | bool, Effect] = {True: "allow", False: "deny", "confirm": "ask"}


@dataclass(frozen=True)
class Rules:
    """Patterns with their effects, of which the last that matches counts.

    `spellings` are the names by which a pattern may mean a tool, such as `{server}_{tool}`.
    """

    effects: list[tuple[str, Effect]]
    spellings: tuple[str, ...] = ("{tool}",)

    def effect(self, server: str, tool: str) -> Effect:
        names = [spelling.format(server=server, tool=tool) for spelling in self.spellings]
        names += [re.sub(r"[^\w-]", "_", name, flags=re.ASCII) for name in names]  # as clients do
        found = (
            effect
            for pattern, effect in reversed(self.effects)
            if any(matches_wildcards(name, pattern) for name in names)
        )
        return next(found, "allow")


def strictest(rules: list[Rules], server: str, tool: str) -> Effect:
    return max((each.effect(server, tool) for each in rules), key=_EFFECTS.index)


def names_at(settings: Any, *keys: str) -> list[str]:
    names = value_at(settings, *keys) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{'.'.join(keys)}: it must be a list of names")
    return names


def entry_rules(entry: ServerEntry) -> Rules:
    """Gemini CLI lets an included tool's name be followed by parentheses."""
    included = (name.partition("(")[0] for name in entry.included_tools)
    excluded = [*entry.excluded_tools, *entry.disabled_tools]
    return Rules([("*", "deny"), *_all(included, "allow"), *_all(excluded, "deny")])


def common_rules(settings: Any) -> list[Rules]:
    """Read the rules of Claude Code, qwen-code and Gemini CLI."""
    qualified = ("mcp__{server}__{tool}", "mcp__{server}")
    rules = [
        Rules(_all(names_at(settings, "permissions", effect), effect), qualified)
        for effect in _EFFECTS[1:]
    ]
    spellings = (*qualified, "{tool}", "{server}__{tool}", "mcp_{server}_{tool}")
    for keys in (("tools", "exclude"), ("tools", "disabled"), ("excludeTools",)):
        rules.append(Rules(_all(names_at(settings, *keys), "deny"), spellings))
    return rules


def opencode_rules(settings: Any) -> list[Rules]:
    """The default agent's rules follow the file's own. `permissions` and `agents` are version 2's."""
    agent = str(value_at(settings, "default_agent") or "build")
    switches, permissions = [], []
    for scope in ((), ("agent", agent), ("agents", agent)):
        switches += _effects_at(settings, *scope, "tools")
        permissions += _effects_at(settings, *scope, "permission")
        listed = value_at(settings, *scope, "permissions") or []
        if not isinstance(listed, list) or not all(value_at(rule, "action") for rule in listed):
            raise InputError('permissions: it must be a list of rules, each with an "action"')
        for rule in listed:
            by_resource = {str(rule.get("resource", "*")): rule.get("effect")}
            permissions += _effects(str(rule["action"]), by_resource, "permissions")
    return [Rules(effects, ("{server}_{tool}",)) for effects in (switches, permissions)]


def zed_rules(settings: Any, server: str) -> list[Rules]:
    """The default profile says which tools there are, and `tool_permissions` which may run."""
    name = str(value_at(settings, "agent", "default_profile") or "write")
    profile = ("agent", "profiles", name)
    has_all = value_at(settings, *profile, "enable_all_context_servers")
    offered = _effects("*", name == "write" if has_all is None else has_all, ".".join(profile))
    offered += _effects_at(settings, *profile, "context_servers", server, "tools")
    permissions = ("agent", "tool_permissions")
    permitted = _effects_at(settings, *permissions, "default")
    tools = value_at(settings, *permissions, "tools")
    for tool in tools if isinstance(tools, dict) else ():
        own = _effects_at(settings, *permissions, "tools", tool, "default")
        permitted += [(tool, effect) for _, effect in own]
    return [Rules(offered), Rules(permitted, ("mcp:{server}:{tool}",))]


def _all(patterns: Iterable[str], effect: Effect) -> list[tuple[str, Effect]]:
    return [(pattern, effect) for pattern in patterns]


def _effects_at(settings: Any, *keys: str) -> list[tuple[str, Effect]]:
    """The setting is an effect for each pattern, or one for all tools."""
    given = value_at(settings, *keys)
    if given is None:
        return []
    by_pattern = given if isinstance(given, dict) else {"*": given}
    where = ".".join(keys)
    return [rule for item in by_pattern.items() for rule in _effects(*item, where)]


def _effects(pattern: str, given: Any, where: str) -> list[tuple[str, Effect]]:
    """OpenCode may give an effect for each resource. That of an MCP tool is always `*`."""
    if isinstance(given, dict):
        fitting = (effect for resource, effect in given.items() if matches_wildcards("*", resource))
        return [rule for effect in fitting for rule in _effects(pattern, effect, where)]
    if given not in (*_EFFECTS, *_SYNONYMS):
        raise InputError(f'{where}: {pattern!r} needs "allow", "ask", "deny", true or false')
    return [(pattern, _SYNONYMS.get(given, given))]
