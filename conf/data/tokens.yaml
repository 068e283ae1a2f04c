# Token files from scripts/make_tokens.py, nanoGPT or llm.c: docs/language-models.md.
_target_: ${pkg:data.tokens.tokens}
root: ???         # a folder with token files, or with one such folder for each source
weights: null     # by source, such as {web: 3, code: 1}; null: all sources, by their size
not_in_val: null  # sources that do not count in val, such as [code]
ignore: null      # files and folders to leave out, such as [old_*.bin]
context: 256      # tokens in a sample
vocab_size: null  # null: as the files say, or else GPT-2's
dtype: null       # of files that do not say: uint16, uint32, int32 or int64; null: by the vocabulary's size
batch_size: 32
eval_batch_size: 16
