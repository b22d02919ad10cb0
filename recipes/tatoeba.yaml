# 125 languages and 400,000 short pairs, in under an hour on a CPU. tatoeba.sh runs it from text to report.
arch: mmnmt_small
encoder-layers: 3
decoder-layers: 2
width: 192
feed-forward-width: 768
heads: 6
dropout: 0  # training lasts less than two epochs

sampling-temperature: 5
tokens-per-update: 4k
targets-per-update: 24
max-tokens: 4096
max-update: 4000

optimizer: muon
lr: 4e-3
adamw-lr-scale: 1.5
muon-momentum: 0.9
adam-betas: (0.85, 0.99)
weight-decay: 0.05
lr-scheduler: polynomial_decay
warmup-updates: 100

valid-sentences: 3000
validate-interval: 1000
save-interval: 1000
save-interval-updates: 1000
keep-interval-updates: 2
no-epoch-checkpoints: true
best-checkpoint-metric: chrf
log-format: simple
log-interval: 50
