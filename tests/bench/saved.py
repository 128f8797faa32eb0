import json
from pathlib import Path


def results(name):
    """The saved results. The page beside them must have a plot, and load nothing from elsewhere."""
    saved = json.loads(Path(f"bench-{name}.json").read_text())
    page = Path(f"bench-{name}.html").read_text()
    assert (
        saved["format_version"],
        "<svg" in page,
        "http" in page.replace("http://127.0.0.1", ""),
    ) == (1, True, False)
    return saved["results"]
