histograms:  # the name that its values are logged under
  _target_: ${pkg:callbacks.histograms.WeightHistograms}
  every: 100  # steps
