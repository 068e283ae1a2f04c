_target_: ${pkg:tasks.pretrain.Pretrain}
