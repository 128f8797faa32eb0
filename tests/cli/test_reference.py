from proxy.cli.options import SETTINGS
from scripts.cli_reference import PAGE, reference


def test_the_page_is_what_the_help_gives():
    advice = "docs/cli.md is stale; run: python -m scripts.cli_reference"
    assert PAGE.read_text(encoding="utf-8") == reference(), advice


def test_each_setting_has_a_line_with_its_variable():
    lines = reference().splitlines()
    for key, setting in SETTINGS.items():
        assert any(
            line.startswith(f"| `--{setting.name}") and f"| `{key.upper()}` |" in line
            for line in lines
        ), key
