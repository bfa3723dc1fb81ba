"""What the workflows do. Nothing here imports ep: hosted jobs and Slurm login nodes need not have it."""
