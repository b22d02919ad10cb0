# `mmnmt demo`: a few thousand short strings in each of nine languages.
vocab-size: 4000
