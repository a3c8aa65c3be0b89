"""Which differences matter: reading the user's source forward from where the function is paused.

A value that every step overwrites before it reads it does not matter, nor does one that only
times the steps. Names stand for the objects that they hold now, so calls and views are followed.
None of the user's code runs, and whatever is not understood counts as a read.
"""
