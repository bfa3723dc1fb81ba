#!/usr/bin/env bash
# From the checkout: sbatch --wait [SLURM_OPTION...] ci/slurm/multi-node.sbatch [suite --runner KEY ...]
# From elsewhere, set EP_CI_DIR to the checkout's ci folder: Slurm runs a copy of this file.
#SBATCH --job-name=ep
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=60
#SBATCH --output=ep-%j.log
exec "${EP_CI_DIR:-$SLURM_SUBMIT_DIR/ci}/slurm/step" "$@"
