from tests.slurm import slurm as slurm
