_target_: ${pkg:models.cnn.CNN}
width: 32      # channels of the first convolution; the second has twice as many
hidden: 128    # units
dropout: 0.25  # before the last layer
outputs: null  # null: one for each class
