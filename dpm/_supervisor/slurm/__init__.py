"""Getting nodes from Slurm, giving them back, and starting processes on them."""
