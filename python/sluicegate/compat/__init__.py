"""Drop-in replacements for other rate limiting packages: change the import, and nothing else."""
