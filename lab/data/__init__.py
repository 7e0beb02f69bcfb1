"""Data files, their shards, and what the sites agree that they mean."""
