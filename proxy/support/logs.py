"""The log of the server and of its models' processes, which all write to standard error."""

import logging


def start_logging(prefix: str = "", level: int = logging.INFO) -> None:
    """`prefix` goes before each message."""
    handler, layout = logging.StreamHandler(), "%(asctime)s %(prefix)s%(message)s"
    handler.setFormatter(logging.Formatter(layout, "%H:%M:%S", defaults={"prefix": prefix}))
    logging.getLogger("proxy").addHandler(handler)
    logging.getLogger("proxy").setLevel(level)
