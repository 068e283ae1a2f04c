# Any torch Dataset. Build on it with `defaults: [dataset]`; docs/data.md has examples.
# Further keys named val_NAME or test_NAME take more datasets to score.
_target_: ${pkg:data.datasets.from_datasets}
train: ???            # a section with the Dataset's _target_
val: null             # null: cut from train
test: null            # null: cut from train, if val is too
transform: null       # for each training sample
eval_transform: null  # for each other sample
collate: null         # a list of samples -> a batch
sharded: null         # for an IterableDataset: does it divide itself among ranks and workers?
val_fraction: 0.1     # 0: train with no validation set
test_fraction: 0.1
folds: null      # cross-validation: the number of folds
fold: 0          # the fold to validate on
balanced: false  # draw every class equally often
