"""``dpm.run``: checking the call, assembling a driver for it, and ending the script."""
