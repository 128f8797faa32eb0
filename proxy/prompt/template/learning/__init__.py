"""Learning a format from a chat template.

We render messages whose words we know, and infer the grammar from what the template puts around
those words. Say that a call of `probe_one` is rendered as

    <do>probe_one<with alpha_one>redone</with><with beta_one>blueone</with></do>

With slots in place of the known words, that is the sketch

    <do>NAME<with KEY>RAW_VALUE</with><with KEY>RAW_VALUE</with></do>

and the part that repeats in it becomes the rule `argument`. `learner` runs the steps:

- `turns` renders a probe message, and cuts the model's own text out of the result.
- `layout` finds the markers around everything that is not a call.
- `sketch` puts in the slots, and `markup` says where one marker ends and the next begins.
- `calls` turns what repeats into rules, and `grammar` writes them as a grammar file.
- `acceptance` keeps that file only if it parses a second, harder set of probes.
"""

from proxy.prompt.template.learning.acceptance import Examiner
from proxy.prompt.template.learning.learner import Learned, examiner_for, learn_grammar
from proxy.prompt.template.learning.turns import UnlearnableError

__all__ = ["Examiner", "Learned", "UnlearnableError", "examiner_for", "learn_grammar"]
