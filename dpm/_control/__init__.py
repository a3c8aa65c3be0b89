"""Reaching a running job from outside: the channel, the names, and what they lead to."""
