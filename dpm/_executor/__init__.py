"""``dpm.Executor``: a caller, a manager that keeps the queue, and workers."""
