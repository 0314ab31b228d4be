"""Seeded damage to bytes and to JSON values. TOKENMILL_FUZZ=100 runs a hundred times as many cases."""

import contextlib
import os
import random

SCALE = int(os.environ.get("TOKENMILL_FUZZ", "1"))
ODD = [None, True, False, 0, 1, -1, 1.5, 2**31, 2**63, 2**64 - 1, 10**30, float("inf"), float("nan")]
ODD += ["", " ", "a", "é", "\udcff", "\0", "a\nb", "9" * 5000, [], [[]], [None], [1], ["a"], {}, {"": {}}, [{}]]


def cases(count):
    """Yield a generator of random numbers for each case, so that any case can be replayed alone."""
    return map(random.Random, range(count * SCALE))


@contextlib.contextmanager
def showing(case):
    try:
        yield
    except BaseException as error:
        error.add_note(f"The input: {ascii(case)[:2000]}")
        raise


def damage_bytes(rng, data, fragments=(b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\x80")):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size, fragment = rng.randint(0, len(data)), rng.choice([1, 1, 2, 8, 50]), rng.choice(fragments)
        end, new = rng.choice(
            [
                (at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (at + size, rng.randbytes(size)),
                (at + size, b""),
                (at, data[at : at + size]),
                (at, fragment),
                (at + len(fragment), fragment),
                (len(data), b""),
            ]
        )
        data[at:end] = new
    return bytes(data)


def damage_value(rng, value, odd=ODD):
    """Return a copy with one part replaced or left out."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(odd)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = damage_value(rng, copy[key], odd)
    return copy


def walk_grammar(matcher, first_ids, pieces, rng):
    """Return a random text's ids that the grammar accepts. A piece that it forbids gives way to any allowed token."""
    matcher = matcher.deep_copy()
    token_ids = []
    step = first_ids
    while matcher.consume_tokens(step) and not matcher.is_accepting():
        token_ids += step
        step = rng.choice(pieces)
        if matcher.validate_tokens(step) < len(step):
            step = [rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias])]
    return token_ids + step
