"""GPT-NeoX's sample order, stated as plainly as possible, and sharing no code with the package."""

from itertools import count

import numpy as np


def packed(documents, wanted, seq_length, seed):
    random = np.random.RandomState(seed)
    tokens = sum(map(len, documents))
    epochs = next(e for e in count(1) if (e * tokens - 1) // seq_length >= wanted)
    order = list(range(len(documents))) * epochs
    random.shuffle(order)
    stream = [token for number in order for token in documents[number]]
    windows = [
        stream[start : start + seq_length + 1]
        for start in range(0, len(stream) - seq_length, seq_length)
    ]
    random.shuffle(windows)
    return windows


def unpacked(documents, wanted, seq_length, seed, allow_chopped):
    room = seq_length + 1
    usable = [doc[:room] for doc in documents if doc and (allow_chopped or len(doc) <= room)]
    samples = [usable[number % len(usable)] for number in range(wanted)]
    np.random.RandomState(seed).shuffle(samples)
    return samples


def pack_until_overflow(documents, wanted, seq_length, seed, allow_chopped):
    room, random = seq_length + 1, np.random.RandomState(seed)
    order = list(range(wanted))
    random.shuffle(order)
    documents, samples = list(documents), [[]]
    while len(samples) <= wanted:
        random.shuffle(documents)
        for document in documents:
            if not document or (len(document) > room and not allow_chopped):
                continue
            if samples[-1] and len(samples[-1]) + len(document) > room:
                samples.append([])
            samples[-1] += document
    return [samples[number][:room] for number in order]


def blend(weights, length):
    """The (source, sample number) of each position."""
    given, result = [0] * len(weights), []
    for position in range(length):
        lags = [weight * max(position, 1) - n for weight, n in zip(weights, given, strict=True)]
        source = lags.index(max(lags))
        result.append((source, given[source]))
        given[source] += 1
    return result
