"""The worker: a torch optimizer and its link to the master."""
