# @package _global_
# A pretrained ResNet-18 on your own images: add data.root=FOLDER.
defaults:
  - override /data: image_folder
  - override /model: resnet18

data:
  size: 224

model:
  weights: DEFAULT

task:
  backbone_lr_scale: 0.0  # frozen; 0.1 trains it gently

trainer:
  max_epochs: 10
