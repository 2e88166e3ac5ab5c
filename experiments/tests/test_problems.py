"""Each number in bold in docs/answers.md is what the code computes."""

import math
import re

import pytest
import torch
from torch import tensor

import goodnews
import metrics
import visualnews
from data import Entity
from support.tests.helpers import ROOT

ANSWERS = re.split(r"\n\d+\. ", (ROOT / "docs/answers.md").read_text("utf-8"))[1:]


def sif():
    weights = [goodnews.sif_weight(tensor([1e-5, 0.05]), a) for a in (1e-3, 1)]
    return [ferry / the for ferry, the in weights]


def component():
    rest = goodnews.remove_first_component(tensor([5.0, 0]), tensor([0.6, 0.8]))
    return [*rest, rest.square().sum() / 25]


def linear_attention():
    return (tensor([0, math.log(3)]) + 5).softmax(0)


def lstm():
    first = tensor([2.0], requires_grad=True)
    steps = [goodnews.lstm_step(torch.zeros(4), first)]
    for _ in range(9):
        steps.append(goodnews.lstm_step(torch.zeros(4), steps[-1][1]))
    steps[-1][1].backward()
    return steps[0][1], steps[0][0], first.grad


def insertion():
    people = [Entity("Ann", "PERSON", 0), Entity("Bo", "PERSON", 1)]
    beta = tensor([[0.4, 0.6], [0.9, 0.1]])
    att, mean = (goodnews.attention_scores(beta, people, mean)[0] for mean in (False, True))
    return att[1], mean[0]


def attention():
    keys = torch.stack([torch.ones(4), torch.zeros(4)])
    source = visualnews.KeysValues(keys, keys, None)
    return [visualnews.attention(n * torch.ones(1, 4), source)[1][0, 0] for n in (1, 2)]


def literal_pointer():
    return [(1 - 0.7 - 0.6) * 0.2]  # which our code, on purpose, cannot compute


def switch():
    switches = visualnews.switch(tensor([math.log(2), 0]), tensor([True, True]))
    a, ids = [tensor([0.3, 0.6, 0.1]), tensor([1.0])], [tensor([0, 1, 0]), tensor([1])]
    return *switches, visualnews.mixture(tensor([0.2, 0.8]), switches, a, ids)[0]


def cider():
    pairs = [metrics.pair_up(["Ann sails", "Bo sails"], [word, ""]) for word in ("Ann", "sails")]
    return [100 * metrics.cider_each(some)[0] for some in pairs]


def entities():
    texts = ["JoAnn Falletta", "Buffalo"], ["Falletta", "Buffalo", "Buffalo"]
    scores = metrics.entity_scores(*([[(name, "") for name in names]] for names in texts))
    return list(scores.values())[:4]


WORKED = sif, component, linear_attention, lstm, insertion, attention, literal_pointer, switch
WORKED += cider, entities


@pytest.mark.parametrize("work, answer", list(zip(WORKED, ANSWERS, strict=True)), ids=range(1, 11))
def test_an_answer_is_what_the_code_gives(work, answer):
    for printed, value in zip(re.findall(r"\*\*(-?[\d.]+)\*\*", answer), work(), strict=True):
        assert f"{tensor(0.0).add(value).item():.{len(printed.partition('.')[2])}f}" == printed
