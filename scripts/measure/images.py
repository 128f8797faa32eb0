"""Our answers about pictures, and their first token, beside those of another server.

    python -m scripts.measure.images .models/smolvlm http://127.0.0.1:8081

The other server must run the same two files, with as many threads as this machine has cores:

    llama-server -m .models/smolvlm/Smol*.gguf --mmproj .models/smolvlm/mmproj-*.gguf \\
        -t 2 -c 8192 --port 8081
"""

import statistics
import sys

from PIL import Image, ImageDraw

from proxy.support.child import serving
from proxy.support.client import Answer, Client
from tests.api.conversations import File, body_of
from tests.pictures import saved

ROUNDS = 2
"""In each round, each server goes first for every other picture."""


def five_pictures() -> dict[str, Image.Image]:
    """They differ in their content, and in their size and shape, which decide how they are tiled."""
    sizes = {"disc": (640, 480), "sign": (900, 300), "chart": (480, 720), "window": (1280, 800)}
    pictures = {name: Image.new("RGB", size, "white") for name, size in sizes.items()}
    disc, sign, chart, window = map(ImageDraw.Draw, pictures.values())
    disc.ellipse((170, 90, 470, 390), "blue")
    sign.text((450, 150), "OPEN 24 HOURS", "black", anchor="mm", font_size=100)
    for index, colour in enumerate(("green", "orange", "purple")):
        chart.rectangle((50 + 140 * index, 500 - 200 * index, 150 + 140 * index, 680), colour)
    window.rectangle((0, 0, 1280, 70), "navy")
    window.text((30, 15), "Settings", "white", font_size=40)
    window.text((340, 300), "Error: the disk is full", "black", font_size=60)
    window.rounded_rectangle((540, 480, 740, 560), 12, "gray")
    window.text((640, 520), "Retry", "white", anchor="mm", font_size=40)
    return {"red": Image.new("RGB", (256, 256), "red")} | pictures


def ask(client: Client, picture: Image.Image, number: int) -> Answer:
    """One pixel differs from round to round, so that neither server has the picture in a cache."""
    picture.putpixel((0, 0), (number, number, number))
    body = body_of("chat", ("user", File(saved(picture)), "Describe this picture."))
    return client.ask(body | {"model": client.model_name, "temperature": 0, "max_tokens": 48})


def main(model: str, other_url: str) -> None:
    with serving(model, "--cache-disk", 0) as server:
        clients, ratios, agreed = (Client(server.url), Client(other_url)), [], 0
        for number in range(ROUNDS):
            for index, (name, picture) in enumerate(five_pictures().items()):
                order = clients[::-1] if (number + index) % 2 else clients
                answers = {client: ask(client, picture, number) for client in order}
                ours, theirs = (answers[client] for client in clients)
                ratios.append(ours.first_seconds / theirs.first_seconds)
                agreed += ours.text.strip() == theirs.text.strip()
                for who, answer in (("ours", ours), ("other", theirs)):
                    figures = (
                        f"{answer.usage['prompt_tokens']:5} tokens {answer.first_seconds:7.2f} s"
                    )
                    print(f"{name:7} {who:6}{figures}  {answer.text!r}", flush=True)
    print(f"Equal answers: {agreed} of {len(ratios)}")
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"Time to first token: {statistics.median(ratios):.3f} times the other's ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
