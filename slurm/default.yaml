# The site file of `mmnmt submit` without --site. Partition, account and time limit are the cluster's defaults.
cpus-per-task: 2
