"""Typed settings, presets, plug-ins and the parser."""
