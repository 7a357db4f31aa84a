"""Opening the web page. Chromium is the machine's, or else Debian's."""

import asyncio
import contextlib
import os
import platform
import shutil
import subprocess
import sys

from playwright.async_api import async_playwright

from tests.debian import debian_source, unpack_from_debian

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


def has_chromium():
    return bool(shutil.which("chromium") or debian_source())


def program_from_debian(package, path):
    """Returns the program, and the environment in which it finds its libraries."""
    root = unpack_from_debian(debian_source(), package, with_libraries=True)
    triplet = f"{platform.machine()}-linux-gnu"
    folders = os.path.split(path)[0], f"usr/lib/{triplet}", f"lib/{triplet}"
    libraries = (str(root / folder) for folder in (*folders, f"usr/lib/{triplet}/pulseaudio"))
    return root / path, os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}


@contextlib.asynccontextmanager
async def chromium():
    program, environment = shutil.which("chromium"), dict(os.environ)
    if not program:
        shell = "chromium-headless-shell"
        program, environment = program_from_debian(shell, f"usr/lib/chromium/{shell}")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program, args=_QUIET, env=environment
        )
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.asynccontextmanager
async def relayed_page(kubeconfig):
    """The address that gpuslice ui prints."""
    command = "-P", "-m", "gpuslice_cli", "ui", "--no-browser", f"--kubeconfig={kubeconfig}"
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=subprocess.PIPE)
    try:
        yield (await process.stdout.readline()).decode().split()[0]
    finally:
        process.kill()
        await process.wait()
