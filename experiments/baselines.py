"""The captioners that both papers compare against.

Five are decoders, trained by GoodNews's loop and filled by its `rand` or `ctx` insertion, or
trained with --no-templates. Three need no training, and `closest` has its own file.
Show, Attend and Tell is `python goodnews.py train --encoding none`.
Shapes are those of goodnews.py.

    python -m experiments.baselines train --model up-down
    python -m experiments.baselines eval --model up-down --insertion rand
    python -m experiments.baselines eval --model textrank --data news.jsonl
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import goodnews
import metrics
import training
from data import Caption, Corpus, Indices, Preparation, Text, pad, spell
from experiments import closest
from goodnews import AdditiveAttention, Attention, Batch, Fitted, GoodNews, Memory, State, lstm_step
from metrics import FUNCTION_WORDS
from support.base.aliases import Argv, Fields
from support.base.flags import Parser, given
from support.base.messages import UserError, run_command, say
from support.base.stems import stem
from support.reading.data_flags import add_preparation_flags
from support.reading.stats import summary
from support.runs import evaluating
from support.runs.commands import check_outputs, print_evaluation
from support.runs.corpora import without_features
from support.runs.model_flags import add_scoring_flags
from training import option

LstmOutput = tuple[Tensor, State, Attention]
_WORDS_READ = 300  # by BreakingNews


@dataclass(frozen=True)
class Config(goodnews.Config):
    encoding: str = option("none", "no baseline attends to sentences", choices=("none",))


PRESETS = {
    name: Config(**asdict(replace(c, encoding="none"))) for name, c in goodnews.PRESETS.items()
}
PRESETS["demo"] = Config(hidden=96, learning_rate=0.004, epochs=8)  # no sentence to find: quicker


def _channels(fitted: Fitted) -> int:
    if not fitted.image_dim:
        raise UserError("This baseline reads only the image. Give it a corpus with images.")
    return fitted.image_dim


class ShowAndTell(GoodNews):
    """Vinyals et al. 2015: x_-1 = CNN(I). The image is the LSTM's first input, and no other."""

    def __init__(self, config: goodnews.Config, fitted: Fitted, inputs: int = 0) -> None:
        super().__init__(config, fitted._replace(image_dim=0))  # the LSTM without its attention
        self.fitted = fitted
        self.first_input = nn.Linear(inputs or _channels(fitted), config.hidden)

    def summary(self, batch: Batch) -> Tensor:
        assert batch.image is not None
        return batch.image.mean(1)

    def start(self, batch: Batch) -> tuple[State, Memory]:
        x = self.first_input(self.summary(batch))
        return lstm_step(self.word_gates(x), torch.zeros_like(x)), (None, None)


class _WordCollate(goodnews.Collate):
    def __call__(self, indices: Indices) -> Batch:
        """In place of sentences, GloVe (B, L, D) for the article's first words."""
        words = [self.corpus.text(index, "article")["word"][:_WORDS_READ] for index in indices]
        mask = pad([np.ones(len(some)) for some in words]).bool()
        vectors = pad([self.corpus.vectors[some] for some in words])
        return super().__call__(indices)._replace(sentences=vectors, mask=mask)


class BreakingNews(ShowAndTell):
    """After Ramisa et al. 2018: x_-1 = W [CNN(I); max_i ReLU(conv(w_i-2 ... w_i+2))]. The article
    is one vector, with no attention over it. The convolution is that of GoodNews's own version."""

    def __init__(self, config: goodnews.Config, fitted: Fitted) -> None:
        filters = config.hidden // 2 + 1
        super().__init__(config, fitted, filters + fitted.image_dim)
        self.convolution = nn.Conv1d(fitted.word_vectors.shape[1], filters, 5, padding=2)

    def collate(self, corpus: Corpus) -> goodnews.Collate:
        return _WordCollate(self.config, self.fitted, corpus)

    def summary(self, batch: Batch) -> Tensor:
        assert batch.sentences is not None and batch.mask is not None
        features = self.convolution(batch.sentences.transpose(1, 2)).relu()  # (B, filters, L)
        article = (features * batch.mask[:, None]).amax(2)
        return article if batch.image is None else torch.cat([article, batch.image.mean(1)], 1)


class _Attending(GoodNews):
    """What the next three share: regions v_k = ReLU(W I_k), an attention, and zeros to start."""

    def __init__(
        self, config: goodnews.Config, fitted: Fitted, inputs: int, gates: int, states: int
    ) -> None:
        super().__init__(config, fitted._replace(image_dim=0))
        H = config.hidden
        self.fitted = fitted
        self.states = states
        self.regions = nn.Linear(_channels(fitted), H)
        self.attend = AdditiveAttention(H, H)
        self.word_gates = nn.Linear(H, gates * H)
        self.context_gates = nn.Linear(inputs * H, gates * H, bias=False)

    def start(self, batch: Batch) -> tuple[State, Memory]:
        v = self.regions(batch.image).relu()  # (B, K, H)
        return (torch.zeros_like(v[:, 0]),) * self.states, (self.attend.source(v), None)


class Att2in2(_Attending):
    """Rennie et al. 2017: c_t = f c_t-1 + i maxout(W_x x_t + W_h h_t-1 + W_I I_t). The attended
    image goes into the cell's input alone, and into none of the three gates."""

    def __init__(self, config: goodnews.Config, fitted: Fitted) -> None:
        super().__init__(config, fitted, inputs=1, gates=5, states=2)
        self.image_to_cell = nn.Linear(config.hidden, 2 * config.hidden, bias=False)

    def advance(self, x_t: Tensor, state: State, memory: Memory) -> LstmOutput:
        h, c = state
        I_t, alpha = self.attend(h, memory[0])
        gates = self.word_gates(x_t) + self.context_gates(h)
        input_gate, forget_gate, output_gate, *candidates = gates.float().chunk(5, -1)
        both = torch.cat(candidates, -1) + self.image_to_cell(I_t)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * torch.maximum(*both.chunk(2, -1))
        h = output_gate.sigmoid() * c.tanh()
        return h, (h, c), (alpha, None)


class UpDown(_Attending):
    """Anderson et al. 2018: h¹_t = LSTM([x_t; mean v; h²_t-1]) asks, and h²_t = LSTM([Att(h¹_t, v);
    h¹_t]) writes. The regions are the ResNet's grid here, not a detector's boxes."""

    def __init__(self, config: goodnews.Config, fitted: Fitted) -> None:
        super().__init__(config, fitted, inputs=3, gates=4, states=4)
        self.language_gates = nn.Linear(3 * config.hidden, 4 * config.hidden)

    def advance(self, x_t: Tensor, state: State, memory: Memory) -> LstmOutput:
        h1, c1, h2, c2 = state
        assert memory[0]
        context = torch.cat([memory[0].features.mean(1), h2, h1], -1)
        h1, c1 = lstm_step(self.word_gates(x_t) + self.context_gates(context), c1)
        attended, alpha = self.attend(h1, memory[0])
        h2, c2 = lstm_step(self.language_gates(torch.cat([attended, h1, h2], -1)), c2)
        return h2, (h1, c1, h2, c2), (alpha, None)


class Adaptive(_Attending):
    """Lu et al. 2017: the sentinel s_t = σ(W_x x_t + W_h h_t-1) ⊙ tanh(c_t) is one more region.
    Its share β of the attention is not spent on the image: ĉ_t = β s_t + (1 - β) Σ_k α_k v_k."""

    def __init__(self, config: goodnews.Config, fitted: Fitted) -> None:
        super().__init__(config, fitted, inputs=2, gates=5, states=2)

    def advance(self, x_t: Tensor, state: State, memory: Memory) -> LstmOutput:
        h, c = state
        assert memory[0]
        v, keys, _ = memory[0]
        gates = self.word_gates(x_t) + self.context_gates(torch.cat([v.mean(1), h], -1))
        gates, sentinel_gate = gates.split(4 * h.shape[1], -1)
        h, c = lstm_step(gates, c)
        s = self.attend.source((sentinel_gate.sigmoid() * c.tanh())[:, None])
        features, keys = torch.cat([v, s.features], 1), torch.cat([keys, s.keys], 1)
        context, alpha = self.attend(h, goodnews.KeysValues(features, keys, None))
        return context + h, (h, c), (alpha[:, :-1], None)


def _input_texts(model: GoodNews, corpus: Corpus, indices: Indices) -> list[str]:
    """Insertion reads the whole article. Without templates, only BreakingNews reads any of it."""
    end = _WORDS_READ if isinstance(model, BreakingNews) else 0
    limit = None if model.config.templates else end
    return [spell(corpus.text(index, "article")[:limit], corpus.lexicon) for index in indices]


def _captioner(name: str, kind: type[GoodNews]) -> training.AnyCaptioner:
    def build(config: goodnews.Config, corpus: Corpus) -> GoodNews:
        return training.made_from(kind(config, goodnews.fit(config, corpus)), corpus)

    def restore(config: goodnews.Config, fitted: Fields) -> GoodNews:
        return kind(config, Fitted(**fitted))

    return replace(
        goodnews.CAPTIONER,
        name=name,
        description=__doc__,
        presets=PRESETS,
        build=build,
        restore=restore,
        reads=_input_texts,
    )


_DECODERS: dict[str, type[GoodNews]] = {
    "show-and-tell": ShowAndTell,
    "att2in2": Att2in2,
    "up-down": UpDown,
    "adaptive": Adaptive,
    "breakingnews": BreakingNews,
}
CAPTIONERS = {name: _captioner(name, kind) for name, kind in _DECODERS.items()}


def textrank(sentences: Sequence[Sequence[str]], damping: float = 0.85) -> Tensor:
    """Mihalcea and Tarau 2004: S_i = (1 - d) + d Σ_j S_j w_ji / Σ_k w_jk, where w_ij is the number
    of shared words / (log |i| + log |j|). A sentence ranks high if those like it do."""
    words = [{stem(w) for w in some if w not in FUNCTION_WORDS} for some in sentences]
    shared = torch.tensor([[float(len(a & b)) for b in words] for a in words]).fill_diagonal_(0)
    sizes = torch.tensor([math.log(max(2, len(some))) for some in sentences])
    votes = F.normalize(shared / (sizes + sizes[:, None]), p=1, dim=1)
    scores = torch.ones(len(words))
    for _ in range(100):
        scores = 1 - damping + damping * scores @ votes
    return scores


EXTRACTS = ("textrank", "lead", "headline")


def _part_read(name: str, corpus: Corpus, index: int) -> Text:
    """The headline, the article's first 18 words, or its first 200 sentences."""
    if name == "headline":
        return corpus.text(index, "headline")
    article = corpus.text(index, "article")
    if name == "textrank":
        return np.concatenate(data.sentences(article)[:200])
    words_before = np.cumsum(article["space"]) - article["space"]  # for each token
    return article[words_before < 18]


def extract(name: str, corpus: Corpus, indices: Indices) -> list[Caption]:
    """The best sentence by TextRank, the first 18 words, or the headline."""
    if name == "headline" and not corpus.lengths("headline")[indices].any():
        raise UserError(f"{corpus.title} has no headlines. Give its records a 'headline' field.")
    captions = []
    for index, reference in zip(indices, corpus.captions(indices), strict=True):
        text = _part_read(name, corpus, index)
        if name == "textrank":
            parts = data.sentences(text)
            sentences = [metrics.normalise(spell(part, corpus.lexicon)) for part in parts]
            text = parts[int(textrank(sentences).argmax())]
        captions.append(closest.as_caption(text, corpus, reference))
    return captions


def _score_extract(name: str, argv: list[str], prog: str) -> None:
    parser = Parser(prog=prog, description="This baseline has nothing to train.")
    parser.add_argument("command", choices=["eval"])
    parser.add_path("--data", "PATH", "(default: the demo)")
    add_scoring_flags(parser)
    parser.add_json()
    add_preparation_flags(parser)
    args = parser.parse_args(argv)
    check_outputs(args)

    options = without_features(args.data, given(args, Preparation), with_images=False)
    corpus = data.prepare(args.data, **options)
    say(summary(corpus))
    split = args.split or evaluating.default_split(args.data, corpus)
    indices = evaluating.samples_to_score(corpus, split)

    captions = extract(name, corpus, indices)
    spacy = args.spacy or corpus.parts["spacy"]
    scores = evaluating.score_captions(corpus, indices, captions, spacy, args.cased, args.protocol)
    result = evaluating.Evaluation(corpus, split, indices, captions, scores)
    if args.errors:
        reads = [spell(_part_read(name, corpus, index), corpus.lexicon) for index in indices]
        result = evaluating.with_causes(result, spacy, reads, args.protocol)
    print_evaluation(args, result, own=None)


def main(argv: Argv = None) -> None:
    prog = "python -m experiments.baselines"
    trained = CAPTIONERS | {"closest": closest.CAPTIONER}
    names = [*trained, *EXTRACTS]
    parser = Parser(prog=prog, description=__doc__, add_help=False)
    parser.add_argument("--model", choices=names, help="with --help, lists that model's flags")
    args, rest = parser.parse_known_args(argv)
    if not args.model and {"-h", "--help"} & set(rest):
        parser.print_help()
    elif not args.model:
        raise UserError(f"Give --model one of {', '.join(names)}.")
    elif args.model in EXTRACTS:
        _score_extract(args.model, rest, f"{prog} --model {args.model}")
    else:
        trained[args.model].main(rest, f"{prog} --model {args.model}")


if __name__ == "__main__":
    run_command(main)
