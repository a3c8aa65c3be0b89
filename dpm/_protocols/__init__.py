"""The protocols that can be used by themselves, on any communicator."""
