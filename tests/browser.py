"""Debian's Chromium, for the tests of pages. A test takes `page`, and is marked `in_browser`."""

import os
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

# A module's tests share one browser, and so its event loop.
in_browser = pytest.mark.asyncio(loop_scope="module")

# It only keeps a broken test from hanging.
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    path = shutil.which("chromium")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH: apt-get install chromium")
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """A script's error, or a breach of the page's Content-Security-Policy, in any tab fails the test."""
    faults = []
    async with await browser.new_context() as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield await context.new_page()
    assert faults == []
