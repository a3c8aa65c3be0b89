"""The ``dpm`` command."""
