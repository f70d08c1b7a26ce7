"""Driving the audit's page in a browser."""

import shutil
import time
from contextlib import ExitStack

from reviewing import decisions_in, serving
from selenium.webdriver import ActionChains

import fastnoisy

_WHEN_IDLE = """const done = arguments[0];
const check = () => (document.body.ariaBusy === "false" ? done() : setTimeout(check, 10));
setTimeout(check);"""


class Page:
    """What a reviewer does, with either store."""

    def __init__(self, browser, folder, is_served, features):
        self.browser = browser
        self.folder = folder
        self.is_served = is_served
        self.features = features
        self.stack = ExitStack()
        self.start()

    def start(self):
        report = (self.folder / "audit/report.html").as_uri()
        self.address = self.stack.enter_context(serving(self.folder)) if self.is_served else report

    def stop(self):
        self.browser.get("about:blank")
        self.stack.close()

    def wait(self):
        self.browser.execute_async_script(_WHEN_IDLE)

    def open(self, queue="suspects"):
        self.browser.get("about:blank")
        self.browser.get(f"{self.address}#queue={queue}")
        self.wait()
        self.script("document.getElementById('review').scrollIntoView()")

    def reload(self):
        self.browser.refresh()
        self.wait()

    def script(self, code, *arguments):
        return self.browser.execute_script(code, *arguments)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).get_attribute("textContent")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        self.wait()

    def click(self, selector):
        self.find(selector).click()
        self.wait()

    def cards(self):
        """Return the action on each shown path."""
        pairs = "return [...document.querySelectorAll('#cards .card')].map((c) => [c.dataset.path, c.dataset.action])"
        return dict(self.script(pairs))

    def decided(self):
        return {path: action for path, action in self.cards().items() if action}

    def save(self):
        saved = self.browser.downloads / "decisions.csv"
        self.click("[data-command=save]")
        until(lambda: saved.exists() and saved.stat().st_size)
        return shutil.move(saved, self.folder / "decisions.csv")

    def apply(self):
        """Make a label version of the decisions, and return all that are in force."""
        if self.is_served:
            self.script("window.isOld = true")
            self.find("[data-command=apply]").click()
            until(lambda: self.script("return !window.isOld && document.readyState === 'complete'"))
            self.wait()
        else:
            fastnoisy.relabel(self.folder / "data", self.save())
        return decisions_in(self.folder / "data")

    def audit_again(self, **options):
        self.stop()
        fastnoisy.audit(self.folder / "data", self.folder / "audit", **{"features": self.features} | options)
        self.start()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
