# The deep 1.3B model: 24+24 layers (after Arivazhagan et al. 2019).
# massive.sh runs it from download to report.
arch: mmnmt_deep
checkpoint-activations: true
zero-sharding: os

sampling-temperature: 5
tokens-per-update: 4M
targets-per-update: 1024
max-update: 250000

optimizer: adafactor
scale-parameter: true
beta1: 0.9
lr: 5e-3  # multiplied by each parameter's RMS
lr-scheduler: inverse_sqrt
warmup-updates: 40000
label-smoothing: 0.1
dropout: 0.1
clip-norm: 1.0

save-interval-updates: 500
keep-interval-updates: 5
no-epoch-checkpoints: true
best-checkpoint-metric: chrf
log-format: simple
log-interval: 10
