"""The Responses API: what a `compaction` item holds.

Clients store the item and send it back, also after a restart or an upgrade. So its `encrypted_content`
has all that it stands for, behind a prefix with the format's version. It is base64, and no secret.
"""

import base64
import json

from pydantic import BaseModel

from proxy.api.common.fields import Objects
from proxy.api.http.bodies import load_json, refuse
from proxy.api.http.failures import Json

_PREFIX = "toolcall-proxy.1."
_INTRODUCTION = "To save space, the conversation so far has been replaced by this summary of it:"


class Compacted(BaseModel):
    items: Objects
    """The input items that were kept as they were. They go before the summary."""
    summary: str

    @staticmethod
    def of(item: Json, where: str) -> "Compacted":
        """It is refused and not skipped, since an answer without the history would be of no use."""
        content = str(item.get("encrypted_content"))
        try:
            data = base64.b64decode(content.removeprefix(_PREFIX), validate=True)
            return Compacted.model_validate(load_json(data.decode()))
        except ValueError:
            why = "is a compaction that this server did not make, or a damaged one"
            refuse(f"{where}.encrypted_content", f"{why}; send the history that it replaced")

    @property
    def content(self) -> str:
        return _PREFIX + base64.b64encode(json.dumps(self.model_dump()).encode()).decode()

    @property
    def message(self) -> str:
        """What the model reads of the summary."""
        return f"{_INTRODUCTION}\n\n{self.summary}"
