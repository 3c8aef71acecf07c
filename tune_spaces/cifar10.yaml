# Learning rate × ramp-up × EMA half-life on CIFAR-10: 36 results from 9 trainings, one GPU each.
#
#   unbroken sweep cifar10 data=PATH
#
# The model is the one in train_fns/configs/cifar10.yaml, trained for a tenth as long. This sweep
# has not been run to the end.
recipe: edm
workers: 1
gpus_per_worker: 1
settings:
  image_size: 32  # with this set, edm refuses to start without data=
  channels: 3
  network: unet
  unet_width: 128
  unet_multipliers: [2, 2, 2]
  unet_blocks: 4
  unet_attention: [16]
  dropout: 0.13
  label_dropout: 0
  guidance: 0
  batch_size: 512
  microbatches: 8
  drop_last: true
  max_steps: 40_000  # 20,480 kimg
  precision: bf16
  compile: true
  ema_rampup_ratio: null  # a ramp-up would give the longer half-lives the same weights
  val_every_updates: 4000
  sample_every_updates: 20_000
space:
  lr: [2e-4, 5e-4, 1e-3]
  lr_rampup_kimg: [500, 2000, 10_000]
  ema_halflife_kimg: [30, 100, 500, 1500]
