_target_: ${pkg:tasks.sft.FineTune}
max_new_tokens: null  # to write for each validation row; null: a few more than the answers have; 0: none
