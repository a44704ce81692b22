"""The pages in Firefox. Selenium drives it, because Playwright needs a build of its own."""

import os
import shutil
import socket

import pytest
from selenium.common import ElementNotInteractableException, StaleElementReferenceException
from selenium.webdriver import Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.java import CACHE, HOST, run, skip_unless_ci
from tests.web.parts import TOKEN
from tests.web.test_worker import url_of
from tests.web.tour import tour

pytestmark = pytest.mark.soak

JOB = """
    flow.dead_letters.sink(ListSink(), name="rejected")
    numbers = flow.source(Quiet(1, 0, 2), name="numbers")
    numbers.map(lambda n: 12 // n, name="divide", on_error="dead_letter").sink(ListSink())
"""


def find_geckodriver():
    """Debian lacks it, so it is fetched if need be. None if that cannot be done."""
    prefix = CACHE / "geckodriver"
    if not (shutil.which("geckodriver") or (prefix / "bin" / "geckodriver").exists()) and shutil.which("micromamba"):
        run("micromamba", "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", "geckodriver")
    return shutil.which("geckodriver") or shutil.which("geckodriver", path=prefix / "bin")


def keep_offline(options, dead_port):
    """geckodriver turns off updates and telemetry. What is left can look up no name, and goes to a dead proxy."""
    settings = {"dns.disabled": True, "trr.mode": 5, "connectivity-service.enabled": False}
    settings |= {"proxy.type": 1, "proxy.failover_direct": False, "proxy.allow_bypass": False}
    for scheme in "http", "ssl":
        settings |= {f"proxy.{scheme}": HOST, f"proxy.{scheme}_port": dead_port}
    for name, value in settings.items():
        options.set_preference(f"network.{name}", value)


@pytest.fixture
def firefox(tmp_path, monkeypatch):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        skip_unless_ci("this test needs Firefox: apt-get install firefox-esr")
    if not (driver := find_geckodriver()):
        skip_unless_ci("this test needs `geckodriver`, or `micromamba` to fetch it from conda-forge")
    # With both paths given, Selenium has no reason to download or report anything. These make sure.
    monkeypatch.setenv("SE_OFFLINE", "true")
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    options = FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("-headless")
    service = FirefoxService(driver, env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)})
    with socket.socket() as dead:
        dead.bind((HOST, 0))
        keep_offline(options, dead.getsockname()[1])
        with Firefox(options, service) as firefox:
            yield firefox


def test_every_page_and_an_action_work_without_a_script_error_and_fit_a_phone(firefox, project, tmp_path):
    faults = []
    # These include breaches of the Content-Security-Policy.
    firefox.script.add_javascript_error_handler(lambda entry: faults.append(entry.text))
    # The dashboard catches what is thrown while it draws a page, and logs that as a warning.
    firefox.script.add_console_message_handler(lambda entry: entry.level != "info" and faults.append(entry.text))
    not_yet = [ElementNotInteractableException, StaleElementReferenceException]
    until = WebDriverWait(firefox, 30, 0.02, not_yet).until

    def press(xpath, keys=Keys.ENTER):
        until(lambda _: firefox.find_element(By.XPATH, xpath).send_keys(keys) or True, f"no {xpath}")

    def shows(text):
        until(lambda _: faults or text.lower() in firefox.find_element(By.TAG_NAME, "body").text.lower(), f"no {text}")
        assert faults == []

    project.write(JOB)
    project.start("--http", "0", "--state", "state", env=os.environ | {"FLOWLET_TOKEN": TOKEN})
    url = url_of(project).rstrip("/")
    firefox.get(url)
    press("//label[contains(., 'Token')]//input", TOKEN + Keys.ENTER)
    press("//button[. = 'Checkpoint']")
    shows(" took ")
    for width in 1280, 360:
        # A window cannot be made as narrow as a phone.
        firefox.browsing_context.set_viewport(firefox.current_window_handle, {"width": width, "height": 800})
        firefox.get(f"{url}/#/jobs/test")
        for link, text in tour("test", "divide"):
            press(f"//a[contains(., '{link}')]")
            shows(text)
            firefox.save_full_page_screenshot(str(tmp_path / f"{width}-{link}.png"))
            assert firefox.execute_script("return document.documentElement.scrollWidth") <= width, link
    # Shows that faults do reach this test, and that none was still on its way.
    firefox.execute_script("document.head.append(Object.assign(document.createElement('style'), {textContent: '*{}'}))")
    until(lambda _: faults)
    assert len(faults) == 1 and "blocked an inline style" in faults[0]
