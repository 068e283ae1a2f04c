"""Where the ranks run: started here, joined under torchrun or srun, or queued on SLURM."""
