"""Learning a format from a chat template.

Probe messages are rendered (`turns`). What stands around reasoning and text gives the `layout`. The
probes' own words become slots (`sketch`), and what repeats between those gives the rules (`calls`,
`tags`). The `grammar` file counts only if it reads back other probes (`acceptance`).
"""

from proxy.prompt.learning.acceptance import Examiner
from proxy.prompt.learning.learner import Learned, Learner
from proxy.prompt.learning.turns import UnlearnableError

__all__ = ["Examiner", "Learned", "Learner", "UnlearnableError"]
