_target_: ${pkg:models.gan.GAN}
noise_size: 64  # the generator's input
width: 32       # channels next to the image
