"""An agent's own decisions, which the daemon and the fault simulator both drive.

Each core takes events and the time, and returns effects for its caller to carry out. Start at `roles`, which
says when to follow and when to coordinate. `member` and `leader` are the two ends of the link between them.
`attempts` admits, stops and reports work, and `gang` starts and stops the nodes of a command together.
"""
