# With GPT-2's vocabulary, 30 million parameters. GPT-2 itself has 12 layers, 12 heads and width 768.
defaults:
  - gpt
  - _self_

layers: 6
heads: 6
width: 384
