"""The text of the unit, and of the file that declares its user."""

import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from edgesched import __version__
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.settings import Settings
from edgesched_agent.ops.install import layout

SYSUSERS = f'u {layout.USER} - "edgesched agent" {layout.HOME}\n'
_MODPROBE, _SMI = "/usr/bin/nvidia-modprobe", "/usr/bin/nvidia-smi"
_NVIDIA = "/proc/driver/nvidia"
_MINORS = f'sed -n "s/^Device Minor:[[:space:]]*/-c=/p" {_NVIDIA}/gpus/*/information'
_NVIDIA_FILES = (
    (_MODPROBE, f"{_MODPROBE} -c=255"),
    (_MODPROBE, f"{_MINORS} | xargs -r {_MODPROBE}"),
    (_MODPROBE, f"{_MODPROBE} -u -c=0"),
    (_MODPROBE, f"find {_NVIDIA}/capabilities -name access | xargs -r -n 1 {_MODPROBE} -f"),
    (_SMI, f"timeout 60 {_SMI} -L"),  # some boxes lack that program, and NVML makes its own files as root
)

_UNIT = """\
# Written by `edgesched install`, which overwrites it. Make changes with `systemctl edit edgesched`.
# Settings: {digest}

[Unit]
Description=edgesched agent {version}
# The agent follows addresses as they come, so a box with no network need not wait for one.
After=network.target nvidia-persistenced.service
RequiresMountsFor={state_dir}
StartLimitIntervalSec=0

[Service]
Type=notify
# CUDA would run a setuid program to make NVIDIA's device files, which NoNewPrivileges forbids. These make
# the control file, one for each card, those of unified memory, and those of MIG slices.
{nvidia_files}
ExecStart={python} -P -m edgesched_agent agent --config {layout.CONFIG}
SyslogIdentifier=edgesched
User={layout.USER}
Group={layout.USER}
SupplementaryGroups={groups}
WorkingDirectory={layout.SETTINGS_DIR}
EnvironmentFile=-{layout.ENVIRONMENT}
CacheDirectory={layout.HOME.name}
CacheDirectoryMode=0700

Restart=always
RestartSec=2
# Bad settings or a wrong token, which another try cannot mend.
RestartPreventExitStatus=2
TimeoutStartSec=180
WatchdogSec=60
# The agent alone gets SIGTERM. It hands its work over, and asks for the time that this may take.
KillMode=mixed
TimeoutStopSec=60

# Each command gets a cgroup, and one that runs out of memory does not take the service with it.
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
LimitNOFILE=65536
LimitMEMLOCK=infinity

# Left out: PrivateDevices and ProtectClock hide accelerators, MemoryDenyWriteExecute stops kernel
# compilers, ProtectControlGroups undoes Delegate, and ProtectHome keeps a command from saving its work.
# ProtectKernelTunables and ProtectKernelLogs cover parts of /proc, and then the kernel gives a service's
# command no /proc of its own.
# With these options, systemd 255 and later leave User=root its CAP_SETUID only if that is ambient.
NoNewPrivileges=yes
CapabilityBoundingSet={capabilities}
AmbientCapabilities={capabilities}
ProtectSystem=full
ReadWritePaths={state_dir}
PrivateTmp=yes
ProtectKernelModules=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_IB
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes

[Install]
WantedBy=multi-user.target
"""


def unit_text(settings: Settings, groups: Sequence[str], config: str) -> str:
    """It changes with the version, the settings and the mesh, and so tells when a restart is due."""
    mesh = settings.token.derive("unit") if settings.token else b""
    ports = (settings.port, settings.mqtt_port, settings.http_port)
    return _UNIT.format(
        digest=hashlib.sha256(config.encode() + mesh).hexdigest()[:16],
        version=__version__,
        python=_word(Path(sys.executable)),
        state_dir=_word(settings.state_dir),
        groups=" ".join(groups),
        capabilities="CAP_NET_BIND_SERVICE" if any(port and port < 1024 for port in ports) else "",
        nvidia_files="\n".join(
            f"ExecStartPre=-+/bin/sh -c 'test ! -x {program} || {script}'"
            for program, script in _NVIDIA_FILES
        ),
        layout=layout,
    )


def _word(path: Path) -> str:
    text = str(path)
    if re.search(r"""["'\\$]""", text) or not text.isprintable():
        raise BadInput(f"a unit cannot name {text!r}: choose a path without quotes, \\ or $")
    text = text.replace("%", "%%")
    return f'"{text}"' if " " in text else text
