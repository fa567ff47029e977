"""The on-disk contract between export and the runtime. docs/bundle.md describes it."""
