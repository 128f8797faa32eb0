"""Which file a hub address led to, so that the next start needs no network."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.models.companions import draft_head_score, is_companion
from proxy.models.files import checked


@dataclass(frozen=True)
class Choice:
    """A downloaded file."""

    path: Path
    confirmed: bool
    """It was chosen from the hub's whole list of files, or named by the user. A choice made offline
    is not confirmed, nor is one from a release that did not yet know of draft heads."""
    projector: str | None = None
    """The name of its vision projector in the repository. It is empty if there is none, and None until
    the hub has said."""
    was_offline: bool = False
    """The hub could not be reached when it was asked for that, so a start does not wait for it again."""

    @property
    def wrong(self) -> bool:
        """Whether the name proves that the file is no model, so that it is never served again."""
        return not self.confirmed and is_companion(self._name)

    @property
    def trusted(self) -> bool:
        """Whether the file can be served without asking the hub for its list again."""
        return self.confirmed or not (self.wrong or draft_head_score(self._name))

    @property
    def _name(self) -> str:
        return "/".join(self.path.parts[-3:])


def recall(pointer: Path) -> Choice | None:
    """Read a choice. The result is None if there is none, or its files are gone or damaged."""
    try:
        stored = json.loads(pointer.read_text())
        path, projector = checked(Path(stored["path"])), stored.get("projector")
        return Choice(
            path,
            stored.get("confirmed") is True,
            projector if isinstance(projector, str) else None,
            stored.get("was_offline") is True,
        )
    except (OSError, ValueError, KeyError, TypeError, ModelError):
        return None


def pointers_in(folder: Path) -> dict[Path, Path]:
    """Give each pointer with the file that it leads to, whether that is still there or not."""
    pointers = {}
    for pointer in folder.glob("*--*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            pointers[pointer] = Path(json.loads(pointer.read_text())["path"])
    return pointers


def remember(pointer: Path, choice: Choice) -> None:
    """Write a choice down."""
    pointer.parent.mkdir(parents=True, exist_ok=True)
    pointer.write_text(json.dumps(asdict(choice) | {"path": str(choice.path)}))
