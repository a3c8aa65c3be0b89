"""Signals, and the thread that reports and ends a job whose main thread is stuck."""
