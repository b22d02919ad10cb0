# The base run of findings.py: 1M target tokens.
arch: mmnmt_tiny
dropout: 0
tokens-per-update: 2k
max-tokens: 2048
max-update: 500

optimizer: muon
lr: 5e-3
adamw-lr-scale: 1.5
muon-momentum: 0.85
adam-betas: (0.8, 0.98)
lr-scheduler: polynomial_decay
power: 0.7
warmup-updates: 25

disable-validation: true
validate-interval: 1000
save-interval: 1000
keep-interval-updates: 1
no-epoch-checkpoints: true
log-format: simple
log-interval: 100
