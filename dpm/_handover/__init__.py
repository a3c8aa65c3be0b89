"""Passing a running job from one launch to the next."""
