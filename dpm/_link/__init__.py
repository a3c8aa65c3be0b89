"""A launch's side of its link to the supervisor: reports, wishes and handovers."""
