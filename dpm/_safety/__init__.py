"""Refusing a change that would alter the answer of the function."""
