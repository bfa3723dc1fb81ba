"""The adapters of other libraries. Each translates and never repairs, and imports its library only when used."""
