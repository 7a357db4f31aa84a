"""Firefox, driven through WebDriver BiDi. Playwright needs commands that Debian's does not have."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess

import aiohttp

from tests.browser import program_from_debian
from tests.debian import debian_source
from tests.waiting import eventually

# It then calls nobody, and still reaches an address on loopback.
_QUIET = 'user_pref("network.dns.disabled", true);\n'


def _installed():
    return shutil.which("firefox-esr") or shutil.which("firefox")


def has_firefox():
    return bool(_installed() or debian_source())


class Tab:
    def __init__(self, socket):
        self._socket, self._numbers, self._context = socket, itertools.count(), None
        self.errors = []

    async def open(self, url):
        await self._call("session.new", capabilities={})
        await self._call("session.subscribe", events=["log.entryAdded"])
        self._context = (await self._call("browsingContext.create", type="tab"))["context"]
        await self._call(
            "browsingContext.navigate", context=self._context, url=url, wait="complete"
        )

    async def value_of(self, expression):
        return json.loads((await self._evaluate(f"JSON.stringify({expression})"))["value"])

    async def shows(self, selector, texts):
        """Waits until the visible elements have just those texts."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"

        async def has_them():
            visible = f"{elements}.filter(each => each.checkVisibility())"
            return await self.value_of(f"{visible}.map(each => each.textContent)") == texts

        await eventually(has_them)

    async def click(self, selector):
        element = await self._evaluate(f"document.querySelector({json.dumps(selector)})")
        origin = {"type": "element", "element": {"sharedId": element["sharedId"]}}
        presses = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        await self._act(
            "pointer", {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *presses
        )

    async def type(self, text):
        keys = itertools.product(text, ("keyDown", "keyUp"))
        await self._act("key", *({"type": kind, "value": key} for key, kind in keys))

    async def go_back(self):
        await self._evaluate("history.back()")

    async def _act(self, device, *actions):
        source = {"type": device, "id": device, "actions": actions}
        await self._call("input.performActions", context=self._context, actions=[source])

    async def _evaluate(self, expression):
        target = {"context": self._context}
        reply = await self._call(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert reply["type"] == "success", reply
        return reply["result"]

    async def _call(self, method, **params):
        await self._socket.send_json(
            {"id": next(self._numbers), "method": method, "params": params}
        )
        while (message := await self._socket.receive_json())["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextlib.asynccontextmanager
async def firefox_tab(url, folder):
    """Opens the page, with a profile in that folder. No script may fail in it."""
    program, environment = _installed(), os.environ
    if not program:
        program, environment = program_from_debian("firefox-esr", "usr/lib/firefox-esr/firefox-esr")
    (folder / "user.js").write_text(_QUIET)
    with (log := folder / "log").open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *(program, "--headless", "--profile", folder, "--remote-debugging-port=0"),
            env=environment | {"HOME": str(folder)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        address = (await eventually(lambda: re.search(r"(ws://\S+)\n", log.read_text())))[1]
        async with aiohttp.ClientSession() as client, client.ws_connect(f"{address}/session") as ws:
            await (tab := Tab(ws)).open(url)
            yield tab
            assert tab.errors == []
    finally:
        process.kill()
        await process.wait()
