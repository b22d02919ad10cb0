# Supervised multimodal translation, on sentence pairs that have images. Requires --features.
arch: mmnmt_small
objectives: pairs
vse-weight: 1

optimizer: muon
lr: 2e-3
lr-scheduler: polynomial_decay
warmup-updates: 200
dropout: 0.1
tokens-per-update: 2k
max-tokens: 2048
targets-per-update: 4
max-update: 8000

valid-sentences: 1000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 500
keep-interval-updates: 1
no-epoch-checkpoints: true
best-checkpoint-metric: chrf
log-format: simple
log-interval: 50
