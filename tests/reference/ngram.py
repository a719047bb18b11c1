"""Back-off n-gram models by their definition, in float64: {words: (log10 probability, log10 back-off)}."""

import collections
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


def _discounts(counts):
    n = collections.Counter(counts)
    if n[1] and n[2] and n[3]:
        found = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
        if min(found) > 1e-6:
            return [0, *found]
    return [0, 0.5, 1, 1.5]


def kneser_ney(lines, thresholds):
    """What `lmplz --discount_fallback --prune THRESHOLDS` estimates. There is a threshold for each order."""
    order, sentences = len(thresholds), [("<s>", *line.split(), "</s>") for line in lines]
    counts = collections.Counter(
        s[i : i + n] for s in sentences for n in range(1, order + 1) for i in range(len(s) - n + 1)
    )
    counts["<s>",], counts["<unk>",] = 0, counts["<unk>",]
    extensions = collections.Counter(ngram[1:] for ngram in counts)
    adjusted = {g: count if len(g) == order or g[0] == "<s>" else extensions[g] for g, count in counts.items()}
    specials = "<unk>", "<s>", "</s>"
    kept = {g for g, count in counts.items() if count > thresholds[len(g) - 1] or g in zip(specials)}

    # For the discounts, lmplz takes the plain counts of the suffixes of the n-gram that it meets last.
    ids = {word: i for i, word in enumerate(dict.fromkeys([*specials, *(w for s in sentences for w in s)]))}
    last = max(counts, key=lambda ngram: [ids[word] for word in reversed(ngram)])
    tallied = adjusted | {last[i:]: counts[last[i:]] for i in range(len(last))}

    probs, backoffs = {(): 1 / (sum(len(g) == 1 for g in kept) - 1)}, {}
    for n in range(1, order + 1):
        ngrams = [ngram for ngram in counts if len(ngram) == n]
        discounts = _discounts(tallied[ngram] for ngram in ngrams)
        retained = {g: (adjusted[g] - discounts[min(adjusted[g], 3)]) * (g in kept) for g in ngrams}
        totals, freed = collections.Counter(), collections.Counter()
        for g in ngrams:
            totals[g[:-1]] += adjusted[g]
            freed[g[:-1]] += adjusted[g] - retained[g]
        for g in ngrams:
            backoffs[g[:-1]] = freed[g[:-1]] / totals[g[:-1]]
            probs[g] = retained[g] / totals[g[:-1]] + backoffs[g[:-1]] * probs[g[1:]]
    probs["<s>",] = 1
    return {g: (math.log10(probs[g]), math.log10(backoffs.get(g, 1))) for g in kept}
