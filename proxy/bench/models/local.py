"""The former place of `proxy.bench.local`, for the engine's tests that still import it here."""

from proxy.bench.local import ask

__all__ = ["ask"]
