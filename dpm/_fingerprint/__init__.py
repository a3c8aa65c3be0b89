"""What a function can reach, and whether any of it differs between two moments or two processes."""
