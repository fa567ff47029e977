"""The forms that a model arrives in. `exporter/source.py` chooses among them."""
