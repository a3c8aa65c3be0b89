"""Jobs that choose their own size."""
