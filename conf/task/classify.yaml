_target_: ${pkg:tasks.classify.Classify}
label_smoothing: 0.0
ema: null               # such as 0.999: evaluate a moving average of the weights
backbone_lr_scale: 1.0  # the rate of all but the last layer; 0 freezes them
