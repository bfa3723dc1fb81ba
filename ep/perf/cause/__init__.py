"""From a slower case to the kernels that made it so."""
