# OPUS-100 as in Zhang et al. 2020: 64k BPE pieces, with languages sampled in proportion to their size.
vocab-size: 64000
vocab-type: bpe
vocab-temperature: 1
vocab-sentences: 10000000
