import random

import pytest

from sealrun.data import hashtree
from sealrun.errors import InputError


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 512, 513, 5000])
def test_any_part_reads_back_and_any_changed_byte_is_found(tmp_path, monkeypatch, size):
    monkeypatch.setattr(hashtree, "_BLOCK", 128)
    draw, path = random.Random(size), tmp_path / "file"
    content = draw.randbytes(size)
    with path.open("w+b") as file:
        writer = hashtree.TreeWriter(file)
        writer.add("first", [content[:50]])
        writer.add("second", [content[50:70], content[70:]])
        root = writer.finish()
    for start, stop in (sorted(draw.choices(range(size + 9), k=2)) for _ in range(20)):
        assert hashtree.TreeFile(path, root).read("second", start, stop) == content[50:][start:stop]
    whole = path.read_bytes()
    for place in [*range(0, len(whole), 37), *range(len(whole))[-1:]]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match="file has changed"):
            hashtree.TreeFile(path, root).check()
