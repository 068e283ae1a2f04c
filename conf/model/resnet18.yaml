_target_: ${pkg:models.torchvision_model.TorchvisionModel}
name: resnet18  # or another of torchvision's classifiers
weights: null   # DEFAULT, or a file with a state dict
outputs: null   # null: one for each class
