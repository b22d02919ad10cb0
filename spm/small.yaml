# Up to about a million pairs. Each line is a flag of `mmnmt prepare`.
vocab-size: 16000
vocab-temperature: 5
