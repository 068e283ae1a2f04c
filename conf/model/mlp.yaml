_target_: ${pkg:models.mlp.MLP}
hidden: 128    # units
outputs: null  # null: one for each class
