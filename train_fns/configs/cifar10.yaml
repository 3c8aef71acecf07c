# The CIFAR-10 settings of Karras et al. 2022:
#
#   unbroken train edm --config train_fns/configs/cifar10.yaml data=PATH --workers 8
#
# This lacks the paper's non-leaky augmentation, so do not expect its scores. It has not been run to
# the end. labels=false gives the unconditional model.

image_size: 32
channels: 3

network: unet
unet_width: 128
unet_multipliers: [2, 2, 2]
unet_blocks: 4
unet_attention: [16]
dropout: 0.13
label_dropout: 0  # the paper uses no guidance
guidance: 0
sampler_steps: 18

precision: bf16  # the paper uses fp32. A GPU older than Ampere needs fp16.
compile: true

batch_size: 512
microbatches: 8  # the same bits on 1 to 8 GPUs; raise it if 64 images do not fit in one
drop_last: true
max_steps: 390_625  # 200,000 kimg
lr: 1e-3
lr_rampup_kimg: 10_000
ema_halflife_kimg: 500
ema_rampup_ratio: 0.05

val_every_updates: 5000
sample_every_updates: 5000
keep_every_updates: 50_000
