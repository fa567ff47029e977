"""Not read from the package's metadata, since a clone runs without being installed."""

VERSION = "0.2.0"
