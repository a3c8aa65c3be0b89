"""The process that makes the executor, and submits the tasks."""
