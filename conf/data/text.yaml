_target_: ${pkg:data.text.text}
root: ???           # a UTF-8 text file
batch_size: 12
eval_batch_size: 64
context: 64         # characters in a sample
val_fraction: 0.1   # taken from the end of the file
test_fraction: 0.0  # likewise, after the validation part
