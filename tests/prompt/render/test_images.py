"""Images on their way through a template."""

from dataclasses import replace

import pytest

from proxy.core.errors import RequestError
from proxy.core.images import Image
from proxy.core.request import Message, Request
from proxy.core.vocabulary import Shown
from tests.common import each_template
from tests.prompt.conversations import TOOLS, own_builder, real_builder, source, step

RED, BLUE, GREEN = (Image(digit * 64, 8, 8, "image/png", b"", (-4,)) for digit in "abc")
ONLY_PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKS_IMAGES = source().replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<picture>' }}{% endfor %}{% endif %}",
)


def screenshot(id, image):
    call, result = step(id)
    return call, replace(result, images=((len(result.content), image),))


def build(builder, *messages, **fields):
    return builder.build(Request(messages, TOOLS, **fields))


def test_an_image_keeps_its_place_in_the_text_of_its_message():
    asked = Message("user", "Is  or  red?", images=((3, RED), (7, BLUE)))
    prompt = build(own_builder(source()), asked)
    assert f"user\nIs {RED.label} or {BLUE.label} red?<|im_end|>" in prompt.text
    assert prompt.images == (RED, BLUE)


def test_text_that_looks_like_an_image_stays_text():
    text = f"<__media__> <image> {RED.label}"
    prompt = build(own_builder(source()), Message("user", text, images=((0, RED),)))
    assert [s.image for s in prompt.segments if isinstance(s, Shown)] == [RED]
    assert text in "".join(s.text for s in prompt.segments if not isinstance(s, Shown))


def test_a_template_that_takes_only_lists_of_parts_shows_text_results_and_images():
    builder = own_builder(ONLY_PARTS)
    assert "user\nHello<|im_end|>" in build(builder, Message("user", "Hello")).text
    prompt = build(builder, Message("user", "Look", images=((0, RED),)), *screenshot("a", BLUE))
    assert prompt.images == (RED, BLUE)
    assert "find_bird" in prompt.text and "seen-a" in prompt.text


def test_a_result_that_becomes_a_user_message_points_to_its_image_only_if_it_has_one():
    history = (Message("user", "Look"), *step("a"), *screenshot("b", BLUE))
    first, _, second = build(own_builder(ONLY_PARTS), *history).text.partition(BLUE.label)
    assert "in plain text" in first.partition("seen-a")[2] and "the image" not in first
    assert second.startswith("\n\nGo on with my request, using what you see in the image.")


def test_a_result_holds_its_image_if_the_template_marks_images_there():
    prompt = build(own_builder(MARKS_IMAGES), Message("user", "Look"), *screenshot("a", RED))
    assert f"tool\nseen-a{RED.label}<|im_end|><|im_start|>assistant" in prompt.text


def test_otherwise_the_images_of_parallel_results_follow_in_one_user_message():
    (first, one), (second, two) = screenshot("a", RED), screenshot("b", BLUE)
    calls = replace(first, calls=first.calls + second.calls)
    text = build(own_builder(source()), Message("user", "Look"), calls, one, two).text
    results, _, following = text.rpartition("<|im_start|>user\n")
    assert "seen-a[image 1 follows]" in results and "seen-b[image 2 follows]" in results
    assert f"Image 1: {RED.label}\nImage 2: {BLUE.label}<|im_end|>" in following


def test_a_template_that_garbles_an_image_is_an_error():
    shouting = source().replace(
        "{{ m.content }}", "{{ m.content | upper if '!' in m.content else m.content }}"
    )
    with pytest.raises(RequestError, match="changes the text around an image"):
        build(own_builder(shouting), Message("user", "Look!", images=((0, RED),)))


@each_template
def test_every_image_reaches_the_model_once_and_in_order(name):
    history = (
        Message("user", "", images=((0, RED),)),
        *screenshot("a", BLUE),
        *screenshot("b", RED),
        Message("assistant", "Done."),
        Message("user", "And this?", images=((3, GREEN),)),
    )
    for end, images in ((3, (RED, BLUE)), (7, (RED, BLUE, RED, GREEN))):
        prompts = [build(real_builder(name), *history[:end]) for _ in range(2)]
        assert prompts[0].images == images
        assert prompts[0] == prompts[1]
