"""A small grammar file, as a user might write one."""

GOOD = """\
start: call+
call: "<do>" NAME argument* "</do>"
argument: "<with " KEY ">" RAW_VALUE "</with>"
%declare NAME KEY RAW_VALUE
"""
