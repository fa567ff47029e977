"""Learns what a bank of experts computes, by running it."""
