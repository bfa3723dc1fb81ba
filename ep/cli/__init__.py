"""The ep command."""
