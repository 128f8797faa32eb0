"""Compares a running server's vectors with those of sentence-transformers, which must be installed.

    make test-models
    .venv/bin/toolcall-proxy serve .models/minilm/all-MiniLM-L6-v2-F16.gguf &
    .models/converter/bin/pip install sentence-transformers
    .models/converter/bin/python -m scripts.measure.embeddings \\
        http://localhost:8080/v1 sentence-transformers/all-MiniLM-L6-v2

It runs in that other environment, so it imports nothing of ours. The code and the long texts are the
starts of this repository's files, so their number changes with it.

The server prepares a text for llama.cpp's WordPiece tokenizer. Without that, the lowest cosines are
0.80 for Korean, Hindi and Bengali, 0.79 for a form feed, and 0.22 for a word of over 100 characters.
"""

import json
import statistics
import sys
import unicodedata
import urllib.request
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]

_ROOT = Path(__file__).parents[2]
_ACCENTS = [
    "Crème brûlée à côté d'un café, s'il vous plaît",
    "Größere Übungen für Äpfel auf der STRAẞE",
    "İstanbul'da ılık bir gün; Łódź, Ångström, smørrebrød",
    "Tiếng Việt có rất nhiều dấu",
]
_TEXTS = {
    "English": ["a", "Hello, world!", "Don't re-use U.S. e-mail: it's $3.50 (50% off)…"],
    "accents": _ACCENTS + [unicodedata.normalize("NFD", text) for text in _ACCENTS],
    "CJK": [
        "今天天气很好，我们去公园散步吧。",
        "東京でガイドブックを買いました。ｶﾀｶﾅ ＡＢＣ",
        "안녕하세요, 오늘 날씨가 좋네요",
        "Seoul (서울) is the capital",
    ],
    "other scripts": [
        "Съешь же ещё этих мягких французских булок",
        "ΟΔΥΣΣΕΥΣ και η Ιθάκη",
        "مَرْحَبًا بالعالم",
        "שָׁלוֹם עולם",
        "भारत एक विशाल देश है",
        "আমি বাংলায় গান গাই",
        "தமிழ் ஒரு பழமையான மொழி",
        "สวัสดีครับ ยินดีต้อนรับ",
    ],
    "emoji and symbols": [
        "I love it 😀🎉",
        "family👨‍👩‍👧 ❤️ 🇵🇹 👍🏽 1️⃣ 🫨",
        "∀x ∈ ℝ: x² ≥ 0 ≠ ½ → ™ © € ﬁne",
        "“quoted” — ‘text’ • ▁low",
    ],
    "whitespace": [
        " ",
        "  a\tb\r\n\r\nc  ",
        "no\u00a0break\u2003em\u3000wide\u2028line",
        "zero\u200bwidth soft\u00adhyphen \ufeffmark",
        "form\x0cfeed tab\x0bstop next\x85line nul\x00l bell\x07 bad\ufffdbyte",
        "private\ue000use un\u0378assigned",
    ],
    "control tokens": ["first [SEP] second", "[CLS] the [MASK] sat [PAD] [UNK]", "[sep] <s> ##ing"],
    "long words": [
        "x" * 100,
        "x" * 101,
        "digest " + "0123456789abcdef" * 8 + " ends",
        "https://example.com/a/b?c=d&key=" + "QUJD" * 40 + "==",
    ],
}


def main(url: str, repository: str) -> None:
    reference = SentenceTransformer(repository, device="cpu")
    # By default it would cut a text at the length that the model was tuned on.
    limit = reference.max_seq_length = reference[0].auto_model.config.max_position_embeddings

    def count(text: str) -> int:
        return len(reference.tokenizer(text, verbose=False).input_ids)

    def starts(pattern: str, size: int) -> list[str]:
        texts = [path.read_text()[:size] for path in sorted(_ROOT.glob(pattern))]
        return [text for text in texts if count(text) <= limit]

    groups = _TEXTS | {"code": starts("proxy/core/*.py", 800), "long": starts("docs/*.md", 1500)}
    groups["long"].append("word " * (limit - 2))
    print("| Texts | How many | Most tokens | Lowest cosine | Median |\n|---|---|---|---|---|")
    for group, texts in groups.items():
        ours = [item["embedding"] for item in _post(url, texts)["data"]]
        cosines = (reference.encode(texts, normalize_embeddings=True) * ours).sum(axis=1).tolist()
        figures = f"{min(cosines):.6f} | {statistics.median(cosines):.6f}"
        print(f"| {group} | {len(texts)} | {max(map(count, texts))} | {figures} |")
        for text, cosine in zip(texts, cosines, strict=True):
            if cosine < 0.999:
                print(f"{cosine:.4f} for {text[:60]!r}", file=sys.stderr)


def _post(url: str, texts: list[str]) -> Any:
    body, headers = json.dumps({"input": texts}).encode(), {"content-type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/embeddings", body, headers)
    ) as reply:
        return json.load(reply)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
