"""The `command` kind: any program, on one node or as a gang on several. Start at `driver.py`.

`edgesched_coordinator.node.gang` decides what each node does, and `gang.py` carries that out. A node's own
folders and processes are a `LocalCommand`, and run under `shim.py`.
"""

STATE_FOLDER = "commands"
