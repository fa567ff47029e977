"""Makes a verified bundle's weights 8 or 4 bits. docs/quantization.md gives the method."""
