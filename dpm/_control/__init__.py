"""Reaching a running job from outside: its name, its status, and requests to resize it."""
