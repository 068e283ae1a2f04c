# A new key needs a default here, and a type in src/engine/config.py.

gpus: auto    # ranks on each node, at most 16 on a CPU; auto: every visible GPU, or one CPU rank
nodes: auto   # auto: the job's nodes, or one
device: auto  # cuda, cpu, or mps for Apple's GPU; auto: cuda, or the CPU if there is no GPU

max_epochs: 20   # an epoch drops its last, incomplete batch
max_steps: null  # replaces max_epochs
max_tokens: null # replaces max_epochs, unless max_steps is set; needs data that counts tokens
max_time: null   # of each launch, such as 4h: save, and stop with exit status 0
val_every: null  # steps; null: once an epoch, or 1000 for a stream. The last step is validated too
log_every: 50    # steps; a logged value is the mean since the line before

precision: auto   # fp32, bf16, or fp16 with loss scaling; auto: bf16 on GPUs that have it
accumulate: 1     # splits each batch into this many passes; the batch does not grow
clip_norm: null   # the largest norm of a phase's gradient
compile: false    # torch.compile each phase's loss

deterministic: false           # the same bits on a GPU too, at some cost in speed
sync_batchnorm: false          # BatchNorm over all ranks' samples; GPUs only
rank_zero_buffers: false       # true: buffers may differ between ranks, and those of rank 0 are used
find_unused_parameters: false  # for models that skip some parameters in some steps
timeout: 10m                   # how long ranks wait for one another; at start-up, at least 20s

eval_samples: null  # for debugging: evaluate only the first so many samples, even if of one class
overfit: false      # train and validate on one batch, as debug=overfit does
