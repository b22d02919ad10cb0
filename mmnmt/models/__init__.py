"""The fairseq model. fairseq imports every module here."""
