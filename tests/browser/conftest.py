"""A real JupyterLab on loopback, in Debian's chromium."""

import json
import shutil
import subprocess
import sys

import pytest
from jobs.conftest import here, launcher  # noqa: F401 (fixtures)
from playwright.sync_api import expect, sync_playwright
from support import ROOT, wait_for

SCREENSHOTS = ROOT / ".env/screenshots"


class Lab:
    def __init__(self, page, server):
        self.page, self._server = page, server

    def open(self, name):
        self.page.goto(f"{self._server['url']}doc/tree/{name}?token={self._server['token']}")
        # Until then, JupyterLab ignores a command to run a cell.
        expect(self.page.locator(".jp-Toolbar-kernelName")).to_contain_text("Python 3")
        self.await_idle()
        self.cells = self.page.locator(".jp-CodeCell")

    def await_idle(self):
        expect(self.page.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute(
            "data-status", "idle"
        )

    def output(self, index):
        return self.cells.nth(index).locator(".jp-OutputArea")

    def type(self, index, code):
        self.cells.nth(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(code)

    def run(self, index, code=None):
        prompt = self.cells.nth(index).locator(".jp-InputPrompt")
        before = prompt.inner_text()
        self.type(index, code) if code else self.cells.nth(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")
        expect(prompt).not_to_have_text(before)
        expect(prompt).not_to_have_text("[*]:")
        return self.output(index)

    def photograph(self, name):
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")


@pytest.fixture
def lab(here, monkeypatch):  # noqa: F811
    chromium = shutil.which("chromium")
    assert chromium, "these tests need a browser: apt install chromium"
    own = here.folder / "jupyter"
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(own))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    expect.set_options(timeout=30_000)
    with subprocess.Popen(command) as server, sync_playwright() as playwright:
        try:
            (entry,) = wait_for(
                lambda: [it for it in own.glob("jpserver-*.json") if it.read_text()]
            )
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1000, "height": 3000})
            yield (made := Lab(page, json.loads(entry.read_text())))
            made.photograph("last")
            browser.close()
        finally:
            server.terminate()
