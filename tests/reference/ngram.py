"""Back-off n-gram models by their definition, in float64: {words: (log10 probability, log10 back-off)}."""

import math


def parse(text):
    model, order = {}, 0
    for fields in map(str.split, text.splitlines()):
        if fields and fields[0].endswith("-grams:"):
            order += 1
        elif order and len(fields) > order:
            model[tuple(fields[1 : order + 1])] = float(fields[0]), float((fields[order + 1 :] or [0])[0])
    return model


def to_arpa(model, order=None):
    orders = [[ngram for ngram in model if len(ngram) == n + 1] for n in range(order or max(map(len, model)))]
    lines = ["\\data\\", *(f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(orders, 1))]
    for n, ngrams in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:"]
        lines += [f"{model[g][0]!r}\t{' '.join(g)}" + f"\t{model[g][1]!r}" * bool(model[g][1]) for g in ngrams]
    return "\n".join([*lines, "", "\\end\\", ""])


def log_prob(model, order, history, word):
    """ln P(word | history)."""
    *history, word = (w if (w,) in model else "<unk>" for w in (*history, word))
    history, total = tuple(history[max(len(history) - order + 1, 0) :]), 0.0
    while history and (*history, word) not in model:
        total += model.get(history, (0, 0))[1]
        history = history[1:]
    return (total + model.get((*history, word), (-100, 0))[0]) * math.log(10)


def random_model(chance, order, num_words=6, per_order=40):
    """Contexts and suffixes are missing at random, and some back-off weights are 0 or positive."""
    words = ["<s>", "</s>", *["<unk>"] * chance.randrange(2), *(f"w{i}" * (1 + i % 5) for i in range(num_words))]
    ngrams = [(word,) for word in words]
    for n in range(2, order + 1):
        shorter = [ngram for ngram in ngrams if len(ngram) == n - 1]
        for _ in range(per_order):
            context = chance.choice(shorter) if chance.random() < 0.8 else chance.choices(words, k=n - 1)
            ngrams.append((*context, chance.choice(words)))
    return {
        ngram: (round(-3 * chance.random(), 5), round(chance.uniform(-1, 0.3), 5) * chance.randrange(2))
        for ngram in ngrams
    }
