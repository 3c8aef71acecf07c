# The learning rate of a small U-Net on Fashion-MNIST, within what two CPU cores can do:
#
#   unbroken sweep fashion data=PATH
recipe: edm
settings:
  channels: 1  # with this set, edm refuses to start without data=
  unet_width: 16
  unet_multipliers: [1, 2, 2]
  dropout: 0  # less than an epoch cannot overfit
  batch_size: 32
  max_steps: 150
  warmup_steps: 30  # the rate then stays constant, so that a run can be extended
  ema_halflife_kimg: null
  sampler_steps: 8
  val_batch_size: 100
  val_every_updates: 100000  # only at the end
  sample_every_updates: null
space:
  lr: [1e-3, 4e-3, 1.6e-2]
  ema_sigma_rel: [0.05, 0.1]
