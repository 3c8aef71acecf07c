# Learning rate × run length on the digits: the lengths branch off one trunk for their cool-downs.
recipe: edm
settings: {lr_schedule: wsd, lr_decay_fraction: 0.1, warmup_steps: 50, ema_rampup_ratio: null}
space:
  lr: [1e-3, 3e-3]
  max_steps: [200, 400, 600, 800, 1000]
  ema_halflife_kimg: [0.5, 2, 8]
