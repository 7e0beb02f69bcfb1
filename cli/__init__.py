"""The `ef21` command."""
