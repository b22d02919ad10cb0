# The smallest model, for smoke tests.
arch: mmnmt_tiny
optimizer: muon
lr: 5e-3
adamw-lr-scale: 1.5
muon-momentum: 0.85
adam-betas: (0.8, 0.98)
lr-scheduler: polynomial_decay
warmup-updates: 30
max-update: 300
max-tokens: 2048
dropout: 0
valid-sentences: 1000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 100
keep-interval-updates: 2
no-epoch-checkpoints: true
best-checkpoint-metric: chrf
log-interval: 20
log-format: simple
