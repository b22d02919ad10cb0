import os

from mmnmt.inference.line_reader import MAX_BATCH_LINES, read_line_batches


def test_read_line_batches_yields_full_batches_from_file(tmp_path):
    lines = [str(index) for index in range(2 * MAX_BATCH_LINES + 5)]
    (tmp_path / "input").write_text("\r\n".join(lines))
    with (tmp_path / "input").open("rb") as file:
        batches = list(read_line_batches(file.fileno(), "input"))
    assert [len(batch) for batch in batches[:2]] == [MAX_BATCH_LINES, MAX_BATCH_LINES]
    assert [line for batch in batches for line in batch] == lines


def test_read_line_batches_yields_complete_lines_from_pipe_without_blocking():
    read_fd, write_fd = os.pipe()
    batches = read_line_batches(read_fd, "input")
    os.write(write_fd, b"one\n\nthr")
    assert next(batches) == ["one", ""]
    os.write(write_fd, b"ee\nfour")
    assert next(batches) == ["three"]
    os.close(write_fd)
    assert list(batches) == [["four"]]
    os.close(read_fd)
