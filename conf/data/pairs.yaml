# Rows with a prompt and a completion, or with chat messages: docs/language-models.md.
_target_: ${pkg:data.pairs.pairs}
root: ???                 # a JSONL, JSON, CSV or Parquet file; or a folder with train, val and test files
tokenizer: ${model.name}
revision: ${oc.select:model.revision,null}  # of the tokenizer, on the hub
tokenizer_options:        # for its from_pretrained
  subfolder: ${oc.select:model.subfolder,null}
  token: ${oc.select:model.token,null}
  trust_remote_code: ${oc.select:model.trust_remote_code,null}
  cache_dir: ${oc.select:model.cache_dir,null}
  local_files_only: ${oc.select:model.local_files_only,null}
max_length: 1024          # tokens
too_long: null            # drop or cut, for longer rows; null: they are refused
ignore: null              # files, columns and keys of a turn to leave out, such as [notes.json, score]
batch_size: 8
val_fraction: 0.1         # of the rows, if there is no val file
test_fraction: 0.0        # likewise
