# The characters of tiny Shakespeare, at the size with which nanoGPT reaches a loss of 1.4697:
#
#   unbroken train lm --config train_fns/configs/shakespeare-gpu.yaml data=input.txt --local
#
# This has never been run on a GPU, so its length and rate are untuned. A model of this size soon
# overfits, so use the best checkpoint.

tokenizer: characters
length: 257  # a context of 256
width: 384
blocks: 6
heads: 6
dropout: 0.2

precision: bf16
cuda_graph: true  # compiling would take longer than the run

batch_size: 64
max_steps: 1000
lr: 0.005
weight_decay: 0.5  # the run sees the text 16 times

val_every_updates: 100
sample_every_updates: 1000
