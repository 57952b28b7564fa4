"""Changes to an input that need no coverage to guide them, aimed at lengths and varints."""

from collections.abc import Sequence
from random import Random

#: Compiled code keeps an integer in a machine word up to 62 bits, and takes another path beyond.
_EDGES = [(1 << bits) + step for bits in (0, 7, 8, 15, 16, 31, 32, 62, 63) for step in (-1, 0, 1)]


def mutated(corpus: Sequence[bytes], random: Random) -> bytes:
    data = bytearray(random.choice(corpus))
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        start = random.randrange(len(data) + 1)
        piece = _piece(corpus, random)
        replaced = random.choice((len(piece), len(piece), 0, 1, random.randrange(16)))
        data[start : start + replaced] = piece
    if random.random() < 0.1:
        del data[random.randrange(len(data) + 1) :]
    return bytes(data)


def _piece(corpus: Sequence[bytes], random: Random) -> bytes:
    edge = random.choice(_EDGES) * random.choice((1, -1)) % (1 << 64)
    match random.randrange(5):
        case 0:
            return edge.to_bytes(8)[-random.choice((1, 2, 4, 8)) :]
        case 1:
            *first, last = (edge >> shift & 127 for shift in range(0, edge.bit_length() or 1, 7))
            return bytes([*(group | 128 for group in first), last])
        case 2:
            other = random.choice(corpus)
            return other[random.randrange(len(other) + 1) :][: random.randrange(64)]
        case _:
            return random.randbytes(random.choice((0, 1, 1, 1, 2)))
