"""Reads fairseq language models without fairseq."""
