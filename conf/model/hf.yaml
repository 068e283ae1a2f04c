# A causal language model from Hugging Face. Further keys, such as +model.revision=..., go to
# from_pretrained. It needs an extra: pip install '.[hf]'
_target_: ${pkg:models.hf.load}
name: ???         # a name on the hub, or a folder, such as an earlier run's export
dtype: float32    # of the frozen base under LoRA: bfloat16 halves its memory
pretrained: true  # false: the same architecture, with new weights
lora:             # the arguments of peft's LoraConfig; model.lora=null trains all weights
  r: 8
  lora_alpha: 16
  lora_dropout: 0.05
  target_modules: all-linear
