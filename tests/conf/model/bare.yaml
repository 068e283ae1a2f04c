_target_: tests.curve.mlp
