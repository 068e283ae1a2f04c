_target_: ${pkg:data.image_folder.image_folder}
root: ???        # class folders, with or without train/, val/ and test/ above them
labels: null     # or a table with the columns path, label and, if you like, split
batch_size: 32
num_workers: 2
size: 64         # images are scaled and cropped to this square
channels: 3      # 1: grey
augment: true    # crops and flips
val_fraction: 0.1   # of each class, where the split is missing
test_fraction: 0.1  # likewise
folds: null      # cross-validation: the number of folds
fold: 0          # the fold to validate on
balanced: false  # draw every class equally often
