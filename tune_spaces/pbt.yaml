# Population-based training on the digits: 8 trials find a course for the rate and the weight decay.
recipe: edm
settings: {max_steps: 800, warmup_steps: 20, ema_halflife_kimg: 1}
search: pbt
samples: 8
pbt: {interval_steps: 100}
space:
  lr: {loguniform: [3e-4, 3e-2]}
  weight_decay: {loguniform: [1e-3, 0.3]}
