"""The one way in which code and values reach another process."""
