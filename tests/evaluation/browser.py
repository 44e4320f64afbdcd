"""Headless Chromium, driven through its DevTools pipe."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Page:
    def __init__(self, process):
        self.process, self.session, self.events, self.unread = process, {}, [], b""
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Page.enable")
        self.call("Runtime.enable")
        self.call("Network.enable")

    def _message(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "Chromium has stopped."
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (message := self._message()):
            self.events.append(message)
        return message["result"]

    def logged(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1280, height=900, touch=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=touch, maxTouchPoints=2)
        self.value("window.left = true")
        self.call("Page.navigate", url=path.resolve().as_uri())
        while not self.value("!window.left && document.readyState == 'complete'"):
            pass

    def value(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        reply = self.call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def of(self, selector, member):
        return self.value(f"document.querySelector({selector!r}).{member}")

    def all_of(self, selector, member="textContent"):
        return self.value(f"[...document.querySelectorAll({selector!r})].map(e => e.{member})")

    def places(self, selector, *fractions):
        """Points at fractions of an element's width, halfway down."""
        self.of(selector, "scrollIntoView({block: 'center'})")
        self.value("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        box = self.of(selector, "getBoundingClientRect().toJSON()")
        return [
            {"x": box["x"] + at * box["width"], "y": box["y"] + box["height"] / 2}
            for at in fractions
        ]

    def drag(self, selector, start=0.5, end=0.5):
        """Press, move and release the mouse."""
        kinds = "mousePressed", "mouseMoved", "mouseReleased"
        for kind, place in zip(kinds, self.places(selector, start, end, end), strict=True):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def touch(self, selector, start, end):
        """Put a finger on each fraction of `start`, and slide them to `end`."""
        steps = self.places(selector, *start), self.places(selector, *end), []
        for kind, points in zip(("touchStart", "touchMove", "touchEnd"), steps, strict=True):
            self.call("Input.dispatchTouchEvent", type=kind, touchPoints=points)

    def press(self, *keys):
        for key in keys:
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key)


@contextmanager
def chromium(profile):
    flags = [*FLAGS, f"--user-data-dir={profile}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root otherwise.
    # It reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
