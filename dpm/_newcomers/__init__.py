"""What every process of a run executes, and how a spawned one gets it."""
