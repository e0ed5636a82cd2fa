"""Greedy soups."""

from pathlib import Path

from helpers import assert_is_average, load, save

import distavg


def test_a_greedy_soup_is_no_worse_than_its_best_and_rejects_a_bad_checkpoint(digits):
    run = digits["train"](Path("run"), epochs=8)
    bad = save({"model": digits["network"]().state_dict()}, "bad.pt")

    def score(state):
        return -digits["validation_loss"](state)

    soup = distavg.greedy_soup([*run, bad], score)
    assert soup.score == score(soup.state_dict) > max(score(load(path)["model"]) for path in run)
    assert bad not in soup.checkpoints
    assert_is_average(soup.state_dict, [load(path)["model"] for path in soup.checkpoints])
