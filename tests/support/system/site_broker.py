"""Certificates and a Mosquitto such as a site has already, on loopback."""

import signal
import socket
import subprocess

from edgesched_agent.mqtt.broker.mosquitto import find_mosquitto
from tests.support.harness import COMMAND, wait_for

_NEW = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


def certify(folder):
    """Writes ca.pem, and cert.pem and key.pem for 127.0.0.1."""
    folder.mkdir(parents=True, exist_ok=True)
    authority = ["-subj", "/CN=site", "-keyout", "ca.key", "-out", "ca.pem"]
    authority += ["-addext", "keyUsage=keyCertSign"]
    leaf = ["-subj", "/CN=box", "-keyout", "key.pem", "-out", "cert.pem", "-CA", "ca.pem", "-CAkey", "ca.key"]
    leaf += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for options in (authority, leaf):
        subprocess.run(_NEW + options, cwd=folder, check=True, capture_output=True)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class SiteMosquitto:
    """With TLS, and the rules that `service acl` prints."""

    def __init__(self, folder, *settings):
        self.folder, self.port = certify(folder), free_port()
        self.ca, self.password_file, self.acl = folder / "ca.pem", folder / "secret", folder / "acl"
        self.password_file.write_text("open sesame\n")
        self._run("mosquitto_passwd", "-c", "-b", "passwords", "agents", "open sesame")
        self.acl.write_text(self._run(*COMMAND, "service", "acl", "--mesh=default", "--user=agents"))
        lines = [f"listener {self.port} 127.0.0.1", "certfile cert.pem", "keyfile key.pem", "user root"]
        lines += ["password_file passwords", "acl_file acl", "set_tcp_nodelay true", *settings]
        (folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        self.url = f"mqtts://agents@127.0.0.1:{self.port}"
        self.flags = [f"--broker={self.url}", f"--broker-ca={self.ca}"]
        self.flags += [f"--broker-password-file={self.password_file}"]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with (self.folder / "log").open("w") as log:
            argv = [find_mosquitto(), "-c", "mosquitto.conf"]
            self.process = subprocess.Popen(argv, cwd=self.folder, stdout=log, stderr=log)
        wait_for(lambda: " running" in (self.folder / "log").read_text(), "the site's broker")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def admit(self, agent, name, *flags):
        """Adds a service, and does what that prints."""
        printed = agent.cli("service", "add", name, *flags).stdout.split()
        with (self.folder / "passwords").open("a") as file:
            print(next(word for word in printed if word.startswith(f"{name}:")), file=file)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "Reloading" in (self.folder / "log").read_text())
        return {"username": name, "password": printed[printed.index("password:") + 1]}

    def _run(self, *argv):
        return subprocess.run(argv, cwd=self.folder, check=True, capture_output=True, text=True).stdout
