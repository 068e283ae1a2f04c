# Submits slurm/multinode.sh. Put your site's values in conf/local/default.yaml.
kind: slurm
time: 4h          # the job's limit; it saves before that, and requeues itself
partition: null
account: null
qos: null
constraint: null
gpu_type: null    # such as a100
mem: null         # for each node, such as 64G
cpus_per_gpu: 4
options: []       # any other sbatch options, such as ["--exclusive"]
rehearse: true    # first build the data and the model here, and try one batch on the CPU
