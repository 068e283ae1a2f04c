_target_: ${pkg:data.cifar10.cifar10}
root: null       # where it is, or is downloaded to; null: a cache
augment: true    # shifts and flips
val_fraction: 0.05  # of the training set
folds: null      # cross-validation: the number of folds
fold: 0          # the fold to validate on
balanced: false  # draw every class equally often
