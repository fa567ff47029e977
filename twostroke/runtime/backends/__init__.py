"""What runs a bundle's graphs. Each implements runtime.batch.Backend."""
