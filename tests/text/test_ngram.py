import random

import pytest
import torch

from pathsum.search import NgramLM
from tests.reference import ngram as reference


@pytest.fixture
def load(tmp_path):
    def run(text, **options):
        (tmp_path / "lm").write_bytes(text.encode() if isinstance(text, str) else text)
        return NgramLM(tmp_path / "lm", **options)

    return run


@pytest.mark.parametrize("order", [1, 2, 3, 4, 7])
def test_scores_follow_the_definition_whatever_ngrams_are_missing(load, device, order):
    for seed in range(3):
        chance = random.Random(seed)
        model = reference.random_model(chance, order, num_words=2 + 2 * seed)
        lm = load(reference.to_arpa(model)).to(device)
        listed = list(model)
        sentences = [[word for _ in range(12) for word in chance.choice(listed)][:12] for _ in range(40)]
        sentences[0][3] = "unheard"
        expected = torch.tensor(
            [
                [reference.log_prob(model, order, ["<s>", *s[:i]], w) for i, w in enumerate([*s, "</s>"])]
                for s in sentences
            ]
        )
        states, found = lm.start_state, []
        for words in zip(*sentences, strict=True):
            log_probs, states = lm.advance(states, lm.word_ids(words))
            found.append(log_probs)
        torch.testing.assert_close(torch.stack([*found, lm.final_log_probs(states)], 1).cpu(), expected)
        torch.testing.assert_close(torch.tensor([lm.word_scores(sentence) for sentence in sentences]), expected)
        every = [[reference.log_prob(model, order, s, word) for word in lm.words] for s in sentences[:3]]
        torch.testing.assert_close(lm.log_probs(states[:3]).cpu(), torch.tensor(every))
