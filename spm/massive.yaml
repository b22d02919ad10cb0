# A hundred languages of very unequal size, as in Arivazhagan et al. 2019: low-resource languages are upsampled.
vocab-size: 64000
vocab-temperature: 5
vocab-sentences: 10000000
