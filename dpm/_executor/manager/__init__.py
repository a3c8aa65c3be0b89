"""The process that holds the queue, and starts and ends the workers."""
