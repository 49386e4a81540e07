"""Many runs from one command: what they are, where each goes, and starting them here or under Slurm."""
