"""Starting jobs: launchers, schedulers, relaunches, and leaving no process behind."""
