"""The stages of `mmnmt prepare`. Each processes one chunk at a time, so memory does not grow with the corpus."""
