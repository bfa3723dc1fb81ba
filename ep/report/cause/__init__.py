"""What made a case slower, or a check fail: the kernels, and the commit."""
