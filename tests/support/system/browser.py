"""Headless Chromium, with the driver on PATH. It downloads nothing, and resolves no name."""

import os
import shutil
import subprocess

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.harness import wait_for

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
]


def chromium(profile, ca=None, hosts=()):
    """It trusts the authority in the file `ca`. `hosts` are more rules for its resolver."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver, "scripts/setup --dev installs chromium and chromedriver"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    rules = ", ".join([*hosts, "MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1"])
    options.add_argument(f"--host-resolver-rules={rules}")
    environment = dict(os.environ)
    if ca:
        environment["HOME"] = str(profile)
        (store := profile / ".pki/nssdb").mkdir(parents=True)
        for words in (["-N", "--empty-password"], ["-A", "-n", "mesh", "-t", "C,,", "-i", ca]):
            subprocess.run(["certutil", "-d", f"sql:{store}", *words], check=True)
    return webdriver.Chrome(options, webdriver.ChromeService(driver, env=environment))


def sign_in(browser, password):
    field = browser.find_element(By.ID, "password")
    wait_for(field.is_displayed, "the form")
    field.send_keys(password, "\n")
