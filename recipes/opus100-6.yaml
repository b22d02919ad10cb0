# OPUS-100, many-to-many, 6+6 layers with language-specific norms and projection (after Zhang et al. 2020).
# opus100.sh runs it from download to report.
arch: mmnmt_base
encoder-layers: 6
decoder-layers: 6

sampling-temperature: 1
tokens-per-update: 64k
max-update: 600000
backtranslation-start: 500000  # the last sixth of the updates also trains the zero-shot directions

optimizer: adamw
adam-betas: (0.9, 0.98)
lr: 7e-4
lr-scheduler: inverse_sqrt
warmup-updates: 4000
label-smoothing: 0.1
dropout: 0.1
clip-norm: 1.0

save-interval-updates: 5000
keep-interval-updates: 5
no-epoch-checkpoints: true
best-checkpoint-metric: chrf
log-format: simple
log-interval: 100
