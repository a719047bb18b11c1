"""What shallow fusion adds to a whole hypothesis, worked out from its text."""

import math
import re


def words_of(text):
    return re.findall(r"[\w']+", text.casefold())


def fusion_score(text, lm=None, lexicon=None, boost=(), lm_weight=1.0, word_bonus=0.0, unknown_penalty=0.0):
    """`lm` is over words, in capitals. `boost` maps phrases to their bonuses."""
    words, total = words_of(text), 0.0
    if lexicon is not None and not set(words) <= set(words_of(" ".join(lexicon))):
        return -math.inf

    def unknown(word):
        return rarest if lexicon is not None else -8 - unknown_penalty * len(word)

    def refund(word):
        return 0.0 if lm is None or word.upper() in lm else lm_weight * max(rarest - unknown(word), 0)

    if lm is not None:
        state, rarest = lm.start_state, min(score for score in lm.log_probs(0).tolist() if score > -200)
        for word in [*map(str.upper, words), "</s>"]:
            log_prob, state = lm.advance(state, lm.word_ids([word])[0]) if word in lm else (unknown(word), 0)
            total += lm_weight * float(log_prob)
        total += word_bonus * len(words)
    for phrase in boost:
        wanted = words_of(phrase)
        matches = sum(words[i : i + len(wanted)] == wanted for i in range(len(words)))
        total += matches * (boost[phrase] + sum(map(refund, wanted)))
    return total
