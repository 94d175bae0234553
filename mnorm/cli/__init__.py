"""The `mnorm` command: arguments in, text out. Nothing imports it."""
