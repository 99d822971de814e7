import os
import re
import shutil
import subprocess

import pytest


def shown_in_chromium(page, scratch):
    """The document once its scripts have run without a complaint, and without them."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync enable-logging=stderr virtual-time-budget=20000 dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={scratch / 'profile'}",
    ]
    done = subprocess.run(
        [*command, page.as_uri()], capture_output=True, encoding="utf-8", timeout=180, check=True
    )
    shown = re.sub(r"<script.*?</script>|data-unformatted=\"[^\"]*\"", "", done.stdout, flags=re.DOTALL)
    assert "CONSOLE" not in done.stderr  # an error, or a request that the page's policy blocked
    return shown
