# Submits slurm/multinode.sh. Put your site's values in conf/local/default.yaml.
kind: slurm
time: 4h          # the SLURM job's limit; it saves before that, and requeues itself
partition: null   # as in sbatch
account: null     # as in sbatch
qos: null         # as in sbatch
constraint: null  # as in sbatch
gpu_type: null    # SLURM's name for it, such as a100
mem: null         # as in sbatch: for each node, such as 64G
cpus_per_gpu: 4   # cores that SLURM gives each rank
options: []       # any other sbatch options, such as ["--exclusive"]
rehearse: true    # before submitting, build the data and the model and try one batch on the CPU
