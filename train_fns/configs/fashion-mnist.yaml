# What two CPU cores can learn of Fashion-MNIST in about half an hour:
#
#   unbroken train edm --config train_fns/configs/fashion-mnist.yaml data=PATH --workers 2

unet_width: 16
unet_multipliers: [1, 2, 4]
dropout: 0  # three epochs are too few to overfit

batch_size: 64
microbatches: 2
max_steps: 3000
lr: 3e-3
warmup_steps: 100
lr_schedule: cosine
ema_halflife_kimg: 10

val_every_updates: 1000
sample_every_updates: 1000
