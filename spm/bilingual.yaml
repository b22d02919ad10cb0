# A bilingual baseline: every character of both languages gets a piece.
vocab-size: 32000
vocab-temperature: 1
character-coverage: 1.0
output-set-size: 32000
