gpus: auto    # ranks on each node; auto: every visible GPU, or one CPU rank
nodes: auto   # auto: the job's nodes, or one
device: auto  # auto, cuda or cpu

max_epochs: 20
max_steps: null  # replaces max_epochs
max_time: null   # of this launch, such as 4h: save and stop; the same command continues
val_every: null  # steps; null: once an epoch
log_every: 50    # steps

precision: auto   # fp32, bf16 or fp16; auto: bf16 on GPUs that have it
accumulate: 1     # splits each batch into this many passes; the batch does not grow
clip_norm: null   # the largest norm of the gradient
compile: false    # torch.compile the loss
cuda_graph: auto  # replay the whole step as one graph; auto: on one GPU

deterministic: false           # the same bits on a GPU too, at some cost in speed
sync_batchnorm: false          # BatchNorm over the global batch; GPUs only
find_unused_parameters: false  # for models that skip some parameters in some steps
timeout: 10m                   # how long ranks wait for one another

eval_samples: null  # evaluate only the first so many samples
overfit: false      # train and validate on one batch
profile: false      # write a profiler trace, and report the time spent waiting for data
