# The characters of tiny Shakespeare, to a validation loss under nanoGPT's 1.88, on one CPU core:
#
#   unbroken train lm --config train_fns/configs/shakespeare-cpu.yaml data=input.txt --local

tokenizer: characters
length: 65  # a context of 64, as in nanoGPT's CPU setting
width: 128
blocks: 2  # in so short a run, four learn no more
heads: 4

batch_size: 24
max_steps: 250
lr: 0.02
warmup_steps: 10
