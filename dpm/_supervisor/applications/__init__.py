"""Programs that know nothing of dpm. It resizes them through their own restart files."""
