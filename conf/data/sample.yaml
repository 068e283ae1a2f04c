# 4,300 Fashion-MNIST images that ship with the project.
_target_: ${pkg:data.fashion_mnist.sample}
root: null       # null: the archives in src/data/sample
augment: false   # shifts and flips
folds: null      # cross-validation: the number of folds
fold: 0          # the fold to validate on
balanced: false  # draw every class equally often
