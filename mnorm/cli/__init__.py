"""The `mnorm` command."""
