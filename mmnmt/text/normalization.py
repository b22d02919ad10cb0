"""The Unicode normalization that `prepare` and `translate` share."""

import unicodedata

NORMALIZATION = "nfc"  # the name that a vocabulary records for `normalize_text`
BYTE_ORDER_MARK = "\ufeff"


def normalize_text(text: str) -> str:
    """Return `text` in NFC, without the byte order marks that concatenated files contain.

    NFKC would lose content that a translation must keep: it turns m² into m2, and full-width punctuation into ASCII.
    """
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace(BYTE_ORDER_MARK, ""))
