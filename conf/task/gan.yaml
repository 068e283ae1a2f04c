_target_: ${pkg:tasks.gan.Adversarial}
