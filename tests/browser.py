import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

NAMED_KEYS = {"Backspace": 8, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "ArrowRight": 39}


def _command(scratch, flags):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    flags += " headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    return ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={scratch / 'profile'}"]


def shown_in_chromium(page, scratch):
    """The document once its scripts have run without a complaint, and without them."""
    command = _command(scratch, "enable-logging=stderr virtual-time-budget=20000 dump-dom")
    done = subprocess.run(
        [*command, page.as_uri()], capture_output=True, encoding="utf-8", timeout=180, check=True
    )
    shown = re.sub(r"<script.*?</script>|data-unformatted=\"[^\"]*\"", "", done.stdout, flags=re.DOTALL)
    assert "CONSOLE" not in done.stderr  # an error, or a request that the page's policy blocked
    return shown


@contextmanager
def chromium(scratch):
    """A tab that takes real keys and clicks, and downloads into `scratch / "downloads"`."""
    command = [
        "sh",
        "-c",
        'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
        "sh",
        *_command(scratch, "remote-debugging-pipe"),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            tab = Tab(process, scratch / "downloads")
            yield tab
            assert not tab.complaints
        finally:
            process.terminate()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Tab:
    """Speaks the DevTools protocol: JSON messages that end in a zero byte."""

    def __init__(self, process, downloads):
        self._process, self._buffer, self._address, self.complaints = process, b"", {}, []
        self.send("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads))
        target = self.send("Target.createTarget", url="about:blank")
        self._address = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.send(f"{domain}.enable")

    def send(self, method, **params):
        self._process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params} | self._address).encode() + b"\0"
        )
        self._process.stdin.flush()
        reply = self._until(lambda message: "id" in message)
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, page):
        """Again, it is a reload."""
        self.send("Page.navigate", url=page.as_uri())
        wait_for(lambda: self.value("location.protocol + document.readyState") == "file:complete")

    def value(self, expression):
        return self.send("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def text(self, selector):
        return self.value(f"document.querySelector({selector!r}).innerText")

    def press(self, *keys):
        for key in keys:
            more = {"windowsVirtualKeyCode": NAMED_KEYS[key]} if key in NAMED_KEYS else {"text": key}
            self.send("Input.dispatchKeyEvent", type="keyDown", key=key, **more)
            self.send("Input.dispatchKeyEvent", type="keyUp", key=key)

    def click(self, selector):
        found = f"document.querySelector({selector!r})"
        box = self.value(f"{found}.scrollIntoViewIfNeeded(), {found}.getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            self.send(
                "Input.dispatchMouseEvent",
                type=kind,
                x=box["x"] + 5,
                y=box["y"] + 5,
                button="left",
                clickCount=1,
            )

    def _until(self, is_wanted):
        while True:
            while b"\0" not in self._buffer:
                chunk = self._process.stdout.read1()
                assert chunk, "Chromium has ended"
                self._buffer += chunk
            text, _, self._buffer = self._buffer.partition(b"\0")
            if is_wanted(message := json.loads(text)):
                return message
            if message.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded"):
                self.complaints.append(message)
