"""Variable-length integers: unsigned in messages, zigzag in records."""

from typing import Final

from floodmark.protocol.schema import Buffer

ONE_BYTE: Final = tuple(bytes([value]) for value in range(0x80))


def read_unsigned(data: Buffer, position: int) -> tuple[int, int]:
    """Return the value and the position after it."""
    if (value := data[position]) < 0x80:
        return value, position + 1
    if (byte := data[position + 1]) < 0x80:
        return value - 0x80 + (byte << 7), position + 2
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a variable-length integer is longer than ten bytes")


def write_unsigned(value: int) -> bytes:
    if value < 0x80:
        return ONE_BYTE[value]
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_signed(data: Buffer, position: int) -> tuple[int, int]:
    value, position = read_unsigned(data, position)
    return (value >> 1) ^ -(value & 1), position


def write_signed(value: int) -> bytes:
    return write_unsigned((value << 1) ^ (value >> 63))
