"""Metrics through a real Prometheus, and the status page in a real browser."""

import http.client
import json
import re
import socket
import subprocess
from contextlib import closing, suppress
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.mesh.test_manual import blocks
from tests.support import models
from tests.support.devices.accelerators import Accelerators, Board
from tests.support.devices.kernels import scaling, scaling_kernel
from tests.support.harness import ROOT, Site, wait_for
from tests.support.mesh import refusal
from tests.support.system.browser import chromium, sign_in

SERVERS = ROOT / ".tools/servers/usr/bin"
MANUAL = "docs/guides/monitor.md"
MARKUP = '<img src=x onerror="document.title=1">\\é'
POLICY = '[accounts.vision]\nbudget = "75%"\n[accounts.speech]\nbudget = "25%"\n'
REQUESTS = 20


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """`a` coordinates and has no HTTP port. `b` has three GPUs, all taken, and `c` a board and the model."""
    folder = tmp_path_factory.mktemp("monitoring")
    with Site(folder) as site:
        site.add("a")
        site.add("b", "--http-port=0", "--device=gpu:3", "--no-coordinate", f"--label=note={MARKUP}")
        site.add("c", "--http-port=0", environment=Accelerators(folder / "box", Board("alpha")).environment)
        status = site.ready()
        assert status["coordinator"] == "a"
        (folder / "policy.toml").write_text(POLICY)
        kernel = scaling_kernel(folder, "twice", 2, source=False, boards=["alpha"])
        for command in (("policy", "apply", folder / "policy.toml"), ("kernel", "add", kernel)):
            done = site["a"].cli(*command)
            assert done.returncode == 0, done.stderr
        ops = site["a"].add_service("ops", "--allow=monitor")["password"]
        talker = site["a"].add_service("talker", "--account=speech")["password"]
        with site["a"].connect() as mesh:
            mesh.submit(scaling("twice", np.ones(4, np.float32))).result(60)
            mesh.deploy("scale", models.scaler(folder / "scale.onnx", 2), replicas=1, needs={"node": "c"})
            for _ in range(REQUESTS):
                mesh.model("scale").infer({"x": np.ones((1, 4), np.float32)})
            for name in ("train", "next-up"):
                needs = {"device_type": "gpu", "count": 3}
                task = {"id": name, "kind": "command", "argv": ["sleep", "600"], "needs": needs}
                mesh.submit(task | {"account": "vision"}).accepted(30)
        ports = {node["name"]: node["http_port"] for node in status["nodes"]}
        yield SimpleNamespace(site=site, ports=ports, ops=ops, talker=talker)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def get(port, path, password=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {password}"} if password else {})
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, text=reply.read().decode())


def scrape(port, password):
    reply = get(port, "/metrics", password)
    assert reply.status == 200, reply.text
    return reply.text


def text(browser, selector):
    """In one step, as the page may redraw between two."""
    script = "const e = document.querySelector(arguments[0]); return e.checkVisibility() ? e.innerText : ''"
    return " ".join(browser.execute_script(script, selector).split())


def wait_to_read(browser, selector, words):
    wait_for(lambda: words in text(browser, selector), f"{words!r} in {selector}")


def open_page(browser, port, password):
    browser.switch_to.new_window("tab")
    browser.get(f"http://127.0.0.1:{port}/")
    sign_in(browser, password)


def test_nothing_of_the_mesh_is_given_without_a_login(watched):
    for path in ("/", "/metrics", "/page/overview"):
        for password in (None, "wrong"):
            reply = get(watched.ports["b"], path, password)
            assert reply.status == 401 and "vision" not in reply.text and "gpu0" not in reply.text
        assert get(watched.ports["b"], path, watched.talker).status == 200
    assert "default-src 'none'" in get(watched.ports["b"], "/").headers["Content-Security-Policy"]
    assert get(watched.ports["b"], "/page/routes.py").status == 404


def test_promtool_passes_the_metrics_and_the_manual_lists_them(watched):
    wait_for(lambda: 'kind="command"' in scrape(watched.ports["b"], watched.ops), "usage to be counted")
    wait_for(lambda: "latency_p99" in scrape(watched.ports["b"], watched.ops), "traffic to be reported")
    names = set()
    for node in "bc":
        metrics = scrape(watched.ports[node], watched.ops)
        check = [SERVERS / "promtool", "check", "metrics"]
        done = subprocess.run(check, input=metrics, text=True, capture_output=True, timeout=60, check=False)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")
        names.update(re.findall(r"^# TYPE edgesched_(\w+)", metrics, re.MULTILINE))
    reference = (ROOT / "docs/reference/metrics.md").read_text()
    listed = set(re.findall(r"`((?:node|device|inference|mesh)_\w+)`", reference))
    assert names <= listed
    assert listed - names <= {f"{of}_temperature_celsius" for of in ("node", "device")}


def test_prometheus_scrapes_every_node_and_counts_nothing_twice(watched, tmp_path):
    (config,) = blocks(MANUAL, "yaml")
    for name, node in (("rack-1", "b"), ("rack-2", "c")):
        config = config.replace(f"{name}:8000", f"127.0.0.1:{watched.ports[node]}")
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + config)
    (tmp_path / "edgesched-password").write_text(watched.ops + "\n")
    (tmp_path / "edgesched-ca.pem").write_text(watched.site["a"].cli("ca").stdout)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def query(expression):
        with suppress(ConnectionError):
            if (reply := get(port, f"/api/v1/query?query={quote(expression)}")).status != 503:
                assert reply.status == 200, reply.text
                return [float(one["value"][1]) for one in json.loads(reply.text)["data"]["result"]]
        return None

    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen([SERVERS / "prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            for expression, value in {
                "sum(up)": 2,
                "sum(edgesched_node_reports_mesh)": 1,
                'sum(edgesched_mesh_nodes{state="ready"})': 3,
                'sum(edgesched_mesh_tasks{state="waiting"})': 1,
                'sum(edgesched_mesh_tasks_ended_total{state="succeeded"})': 1,
                "sum(edgesched_device_tasks_running)": 3,
                "sum(edgesched_device_reserved_ratio)": 3,
                "sum(edgesched_device_reprogrammings_total)": 1,
                'sum(edgesched_device_workers{state="idle"})': 1,
                'sum(edgesched_mesh_account_budget{account="speech",resource="devices"})': 1,
                'sum(edgesched_mesh_account_held{account="vision",resource="devices"})': 3,
                'sum(edgesched_inference_answered_total{model="scale",node="c"})': REQUESTS,
                'sum(edgesched_inference_latency_seconds_bucket{le="+Inf"})': REQUESTS,
            }.items():
                wait_for(lambda e=expression, v=value: query(e) == [v], f"{expression} to be {value}")
            examples = re.findall(r"\| `(.*edgesched_.*)` \|", (ROOT / MANUAL).read_text())
            assert examples and all(query(example) is not None for example in examples)
        finally:
            prometheus.kill()


def test_a_service_sees_only_its_own_account_and_tasks(watched):
    port = watched.ports["b"]
    families = text_string_to_metric_families(scrape(port, watched.talker))
    assert {sample.labels.get("account") for one in families for sample in one.samples} == {None, "speech"}
    for password, sees in ((watched.ops, True), (watched.talker, False)):
        shown = get(port, "/page/overview", password).text
        assert [word in shown for word in ("vision", "next-up", "speech")] == [sees, sees, True]


def test_the_page_shows_the_mesh_and_keeps_text_as_text(watched, browser):
    open_page(browser, watched.ports["c"], "wrong")
    wait_to_read(browser, "#refusal", "not the password")
    sign_in(browser, watched.ops)
    wait_to_read(browser, "#summary", "Nodes ready 3 / 3 coordinator a")
    wait_to_read(browser, "#devices", "twice")
    assert f"note={MARKUP}" in text(browser, "#nodes")
    assert not browser.find_elements("css selector", "main img")
    assert re.search(
        r"train .* running .* b/gpu0, b/gpu1, b/gpu2 next-up .* waiting", text(browser, "#queue")
    )
    assert re.search(r"speech 0 / 1 .* vision 3 / 3", text(browser, "#budgets"))
    assert re.search(r"a – b [\d.]+ ms", text(browser, "#links"))  # noqa: RUF001
    assert re.search(r"scale ?v1 c/cpu0 [\d.]+/s [\d.]+ ms", text(browser, "#models"))

    browser.find_element("id", "filter").send_keys("GPU1")
    assert re.findall(r"\w/\w+\d", text(browser, "#devices")) == ["b/gpu1"]
    browser.refresh()
    wait_to_read(browser, "#pulse", "live")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
    assert loaded and all(url.startswith(browser.current_url) for url in loaded)
    assert not any(watched.ops in url for url in (browser.current_url, *loaded))
    assert [
        entry for entry in browser.get_log("browser") if entry["source"] in ("javascript", "security")
    ] == []

    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    browser.find_element("id", "sign-out").click()
    assert "gpu0" not in browser.page_source and browser.execute_script("return sessionStorage.length") == 0


def test_the_page_finds_any_task_shows_failures_and_keeps_its_columns_in_view(watched, browser):
    with watched.site["a"].connect() as mesh:
        failing = mesh.submit({"id": "f" * 118, "argv": ["sh", "-c", "exit 7"], "needs": {"cpus": 0.1}})
        assert refusal(failing.result, 30).code == "exited"
        job = {"argv": ["true"], "account": "speech", "needs": {"device_type": "gpu"}, "min_runtime_s": 0}
        waiting = [mesh.submit(job | {"id": f"job-{n:02}-{'x' * 111}"}) for n in range(20)]
        waiting[-1].accepted(30)
        open_page(browser, watched.ports["b"], watched.talker)
        wait_to_read(browser, "#queue", "0 running and 20 waiting in the account speech")
        assert re.search(r"speech .* 20$", text(browser, "#budgets")) and text(browser, "#failed") == ""

        open_page(browser, watched.ports["b"], watched.ops)
        wait_to_read(browser, "#failed", "exited with code 7")
        assert "job-19" not in text(browser, "#queue") and "for its turn" not in text(browser, "#queue")
        assert "serves scale" in text(browser, "#devices")
        for width in (1280, 1000, 360):
            screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            script = "return [queue, failed, document.body].map(e => e.scrollWidth - e.clientWidth)"
            assert browser.execute_script(script) == [0, 0, 0]
        browser.find_element("id", "filter").send_keys("JOB-19")
        wait_to_read(browser, "#queue", "job-19")
        assert text(browser, "#queue").count("job-") == 1
        for task in waiting:
            task.cancel()
    assert "b/gpu0,b/gpu1,b/gpu2" in watched.site["a"].cli("tasks", "--live").stdout
    assert len(re.findall(r"b/gpu\d .* 1 running", watched.site["a"].cli("status").stdout)) == 3


def test_revoking_a_service_signs_its_page_out(watched, browser):
    open_page(browser, watched.ports["b"], watched.site["a"].add_service("brief")["password"])
    wait_to_read(browser, "#queue", "only the tasks of brief")
    assert watched.site["a"].cli("service", "revoke", "brief").returncode == 0
    wait_to_read(browser, "#refusal", "revoked")
    assert "gpu0" not in browser.page_source


def test_the_page_and_the_metrics_ride_out_the_loss_of_coordinators(watched, browser):
    """Last, since it ends agents."""
    site, ports = watched.site, watched.ports
    open_page(browser, ports["b"], watched.ops)
    wait_to_read(browser, "#summary", "coordinator a")
    site["a"].kill()
    wait_to_read(browser, "#summary", "2 / 3 coordinator c")
    assert text(browser, "#stale") == ""
    assert "c took over as coordinator" in text(browser, "#warnings")
    wait_to_read(browser, "#failed", "exited with code 7")
    assert 'edgesched_mesh_node_up{node="a"} 0.0' in scrape(ports["c"], watched.ops)
    wait_for(lambda: "edgesched_mesh_" not in scrape(ports["b"], watched.ops), "b to leave the mesh to c")

    site["c"].kill()
    wait_to_read(browser, "#stale", "old: this agent has no coordinator")
    assert "b/gpu0" in text(browser, "#devices") and text(browser, "#pulse") == "stale"
    assert browser.execute_script("return document.querySelector('#stale a').href").endswith(
        f":{ports['c']}/"
    )
    assert 'edgesched_node_joined{node="b"} 0.0' in scrape(ports["b"], watched.ops)
    site["a"].start()
    wait_to_read(browser, "#pulse", "live")
    site["b"].kill()
    wait_to_read(browser, "#stale", "this agent does not answer")
