"""An agent's own decisions, which the daemon and the fault simulator both drive."""
