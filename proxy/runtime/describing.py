"""A chat model's template, format and card. None of them needs its weights."""

from pathlib import Path
from typing import NamedTuple

from proxy.core.settings import ModelSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import ModelInfo
from proxy.formats import Format, builtin_formats, load_format
from proxy.prompt.template.detection import Detection, detect
from proxy.prompt.template.sandbox import CHATML, Template
from proxy.runtime.card import ModelCard
from proxy.runtime.sampling import sampling_defaults
from proxy.support.chat_templates import read_chat_template
from proxy.support.files import read_text


class Description(NamedTuple):
    card: ModelCard
    detection: Detection
    template: Template
    vocabulary: Vocabulary
    """It knows the control tokens of the template."""


def describe(info: ModelInfo, settings: ModelSettings, format: Format | None = None) -> Description:
    """A `format` overrides both `--format` and detection."""
    source, origin = info.template or CHATML, f"the chat template of {info.name}"
    if settings.chat_template:
        source, origin = read_chat_template(settings.chat_template), str(settings.chat_template)
    vocabulary = info.vocabulary.with_controls_in(source)
    bos, eos = vocabulary.token_text(vocabulary.bos), vocabulary.token_text(vocabulary.eos)
    template = Template(source, bos, eos, origin)
    if given := format or (settings.format and load_format(settings.format)):
        is_file = not format and builtin_formats().get(given.name) is not given
        grammar = read_text(Path(settings.format or "")) if is_file else None
        detection = Detection(given, "given by --format")
    else:
        detection = detect(template, vocabulary.controls | vocabulary.added)
        grammar = detection.source or None
    sampling, sources = sampling_defaults(info, settings, settings.thinking)
    card = ModelCard(
        info.name,
        "chat",
        info.context_size,
        settings.parallel,
        info.device,
        info.file,
        info.memory,
        format=detection.format.name,
        grammar=grammar,
        template=source,
        thinks=any(closer.strip() in source for closer in detection.format.reasoning.closers),
        thinks_by_default=bool(settings.thinking),
        takes_images=bool(info.projector),
        bos=bos,
        eos=eos,
        sampling=sampling,
        max_tokens=settings.max_tokens,
        sampling_sources=tuple(sources.items()),
    )
    return Description(card, detection, template, vocabulary)
