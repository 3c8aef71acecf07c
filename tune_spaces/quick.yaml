# Learning rate × warmup × EMA half-life on the digits: 36 results from 9 trainings.
recipe: edm
settings: {max_steps: 600, ema_rampup_ratio: null}
space:
  lr: [3e-4, 1e-3, 3e-3]
  warmup_steps: [0, 50, 200]
  ema_halflife_kimg: [0.5, 2, 8, 32]
