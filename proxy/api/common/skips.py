"""The parts of a request that have no effect here, of which the client must be told."""

from proxy.core.events import Repair, RepairKind


class Skips:
    """Owns the reports of what was skipped in one request. They are sent with its answer.

    We skip a part, and do not refuse it, where the answer is still useful without it. That matters
    most in the history, which a client sends again and again, so that one refusal would end the
    conversation for good. Each `where` is the part's place in the request, such as `tools[2]`.
    """

    def __init__(self) -> None:
        self.repairs: list[Repair] = []

    def tool(self, where: str, kind: object, why: str = "does not exist here") -> None:
        self._add(RepairKind.SKIPPED_TOOL, f"{where}: the tool {_quoted(kind)} {why}")

    def edit(self, where: str, kind: object) -> None:
        self._add(RepairKind.SKIPPED_EDIT, f"{where}: {_quoted(kind)} was not run")

    def input(self, where: str, kind: object, why: str = "") -> None:
        detail = f"{where}: the model was not given {_quoted(kind)}"
        self._add(RepairKind.SKIPPED_INPUT, f"{detail}: {why}" if why else detail)

    def field(self, where: str, why: str) -> None:
        self._add(RepairKind.SKIPPED_FIELD, f"{where} has no effect: {why}")

    def _add(self, kind: RepairKind, detail: str) -> None:
        self.repairs.append(Repair(kind, detail))


def _quoted(kind: object) -> str:
    """The client chose it, so it may be anything."""
    return repr(str(kind)[:60])
