"""Showing where a job is stuck, for the core's watchdog."""
