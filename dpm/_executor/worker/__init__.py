"""The processes that run the tasks."""
