"""What stays while launches come and go: a job's name, status, requests, launches and hosts."""
