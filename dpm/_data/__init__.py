"""Declared data: its kinds, the store that holds it, and moving it at a resize."""
