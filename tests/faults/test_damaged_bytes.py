import random

from wire_targets import feed, samples


def test_damaged_messages_are_refused_or_read_and_never_crash():
    sound, draw = samples(), random.Random(0)
    assert all(map(feed, sound))
    accepted = []
    for _ in range(2000):
        data = bytearray(draw.choice(sound))
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(1, min(len(data), draw.choice([40, 4000])))] = draw.randrange(256)
        accepted.append(feed(bytes(data)))
    assert 0.05 < sum(accepted) / len(accepted) < 0.95
