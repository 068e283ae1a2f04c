_target_: ${pkg:models.deep_cnn.DeepCNN}
widths: [64, 128, 256]  # channels of each stage
average_flips: false    # in evaluation, average each image with its mirror image
