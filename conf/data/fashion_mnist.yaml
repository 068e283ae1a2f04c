_target_: ${pkg:data.fashion_mnist.whole}
root: null       # the folder of the four archives; null: Debian's, or a cache
mirror: https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion  # for missing archives
augment: true    # shifts and flips
val_fraction: 0.05  # of the training set
folds: null      # cross-validation: the number of folds
fold: 0          # the fold to validate on
balanced: false  # draw every class equally often
