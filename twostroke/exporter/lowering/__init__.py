"""Turns the trace's opaque nodes into what a target runs."""
