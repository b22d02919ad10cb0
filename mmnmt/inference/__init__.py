"""Translation of text with a trained model, on CTranslate2 or torch, and conversion to CTranslate2."""
