"""Device code for the contract's optional features. A config that does not use a feature compiles none of it."""
