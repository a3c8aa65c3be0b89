"""The side of a cluster that is in the calling process, such as a notebook."""
