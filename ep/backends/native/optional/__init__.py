"""The host side of the contract's optional features. A buffer builds only those that it uses."""
