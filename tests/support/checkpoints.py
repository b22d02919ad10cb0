"""Validation records and file corruption for the tests of stored models."""


def build_record(update):
    return {"update": update, "tokens": 64 * update, "seconds": update, "loss": 1.5, "groups": {}, "directions": {}}


def corrupt_tensor(path, tensor):
    """Flip one bit of `tensor` where the file `path` stores it."""
    content = bytearray(path.read_bytes())
    content[content.index(tensor.numpy().tobytes()) + 100] ^= 1
    path.write_bytes(content)
