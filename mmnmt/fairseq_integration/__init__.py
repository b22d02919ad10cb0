"""The subclasses and patches that adapt fairseq.

`entry.install_patches` applies the few patches that all fairseq commands need. Those for training are listed in
`processes`, and apply only while an mmnmt task trains, so other tasks run on upstream fairseq.
"""
