# The bilingual baseline: the 400M architecture without language-specific layers.
# Select the direction with --directions de-en. bilingual.sh runs it from download to report.
arch: mmnmt_big
no-language-norm: true
no-language-projection: true

tokens-per-update: 1M
max-update: 100000
patience: 10  # early stopping: a small corpus overfits long before max-update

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
