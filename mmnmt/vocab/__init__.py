"""The shared SentencePiece vocabulary, with its language tags and target vocabulary shortlists."""
