# A site file. Copy it, edit it, and pass it as `mmnmt submit --site FILE`. docs/slurm.md is the reference.

# Long sbatch options. `true` sets an option that takes no value.
partition: gpu
account: my-project
time: 24:00:00
cpus-per-task: 8
mem-per-gpu: 64G
signal: USR1@600  # seconds before the time limit; must cover one update, one validation and one checkpoint

# The job script applies these four in this order.
setup:  # bash commands
  - source /etc/profile.d/modules.sh
modules:
  - cuda/12.8
environment:  # literal values, without shell expansion
  NCCL_DEBUG: WARN
prepend-path:  # prepended to the variable's current value
  LD_LIBRARY_PATH: /opt/nccl/lib:/opt/aws-ofi-nccl/lib
