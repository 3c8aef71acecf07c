recipe: denoiser.py
settings: {max_steps: 300, log_every_updates: 50, keep_last: 1, ema_rampup_ratio: null}
asha: {grace_steps: 20, reduction_factor: 20}
space:
  lr: [0.01, 0.0001, 0.03, 0.003]
  ema_halflife_kimg: [0.1, 1]
