_target_: ${pkg:models.gpt.GPT}
layers: 4
heads: 4
width: 128    # of the residual stream
dropout: 0.0
