"""The examples for systemd and launchd, checked by their own tools where those are installed."""

import plistlib
import re
import shutil
import subprocess

import pytest

from tests.common import ROOT

UNIT = ROOT / "examples" / "service" / "toolcall-proxy.service"
PLIST = UNIT.with_name("local.toolcall-proxy.plist")


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


def complaints(folder, text):
    """The tool wants the program to exist, and it exits with 0 after ignoring a faulty line."""
    unit = folder / UNIT.name
    unit.write_text(re.sub(r"(?m)^ExecStart=/\S+", f"ExecStart={shutil.which('true')}", text))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    lines = done.stderr.splitlines()
    return lines if done.returncode else [line for line in lines if UNIT.name in line]


@needs("systemd-analyze")
def test_systemd_accepts_the_unit_and_would_notice_a_mistake(tmp_path):
    text = UNIT.read_text()
    assert complaints(tmp_path, text) == []
    assert "mixd" in str(complaints(tmp_path, text.replace("KillMode=mixed", "KillMode=mixd")))


def test_the_launchd_job_starts_the_server_with_its_log(tmp_path):
    job = plistlib.loads(PLIST.read_bytes())
    assert job["Label"] == PLIST.stem
    home = tmp_path / "a home"
    program, logs = home / "toolcall-proxy/.venv/bin/toolcall-proxy", home / "Library/Logs"
    for folder in (program.parent, logs):
        folder.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "$@" >&2\n')
    program.chmod(0o755)
    subprocess.run(job["ProgramArguments"], env={"HOME": str(home)}, check=True)
    assert (logs / "toolcall-proxy.log").read_text().startswith("serve Qwen/")


@needs("plutil")
def test_plutil_accepts_the_launchd_job():
    done = subprocess.run(["plutil", "-lint", PLIST], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
