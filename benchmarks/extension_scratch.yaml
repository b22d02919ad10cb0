# The bilingual baseline of extension.py. The learning rate halves on each validation plateau, until early stopping.
arch: mmnmt_tiny
no-language-projection: true
dropout: 0.2
label-smoothing: 0.1
tokens-per-update: 2k
max-tokens: 2048

optimizer: muon
lr: 5e-3
adamw-lr-scale: 1.5
muon-momentum: 0.85
adam-betas: (0.8, 0.98)
weight-decay: 0.1
lr-scheduler: reduce_lr_on_plateau
lr-shrink: 0.5
lr-threshold: 0.005
warmup-updates: 25
patience: 2

best-checkpoint-metric: chrf
validate-interval: 3
save-interval: 3
no-epoch-checkpoints: true
log-format: simple
log-interval: 200
