"""The commands. To add one, write a click command in a module here, and give it a row in `COMMANDS`.

The function has the command's name, with `_` for `-`. Its help becomes the manual's reference.
`nodes.forget` is a short one to copy.
"""

# Each command's module, in the order of `--help`. A module is imported only when one of its commands runs.
COMMANDS = {
    "demo": "demo",
    "agent": "agent",
    "token": "token",
    "ca": "ca",
    "status": "status",
    "run": "run",
    "tasks": "tasks",
    "explain": "tasks",
    "logs": "tasks",
    "cancel": "tasks",
    "retry": "tasks",
    "data": "data",
    "kernel": "kernel",
    "model": "model",
    "service": "service",
    "policy": "policy",
    "resolve": "resolve",
    "usage": "usage",
    "drain": "nodes",
    "undrain": "nodes",
    "forget": "nodes",
    "simulate": "simulate",
    "install": "install",
    "uninstall": "install",
    "doctor": "doctor",
    "leave-etcd": "agent",
}
