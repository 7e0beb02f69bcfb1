"""Job settings: their schema, their sources and their defaults."""
