# Rows with a prompt and a completion, or with chat messages: docs/examples.md.
_target_: ${pkg:data.pairs.pairs}
root: ???                 # a JSONL, CSV or Parquet file; or a folder with train, val and test files
tokenizer: ${model.name}
revision: ${oc.select:model.revision,null}  # of the tokenizer, on the hub
max_length: 1024          # tokens; longer rows are left out, and counted
batch_size: 8
val_fraction: 0.1         # of the rows, if there is no val file
test_fraction: 0.0        # likewise
