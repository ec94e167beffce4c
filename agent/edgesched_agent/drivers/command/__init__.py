"""The `command` kind: any program, on one node or as a gang on several. Start at `driver.py`.

Each node's part is a `Member`, whose processes run under `shim.py`.
"""

STATE_FOLDER = "commands"
