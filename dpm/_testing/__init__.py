"""What is behind ``dpm.testing``."""
