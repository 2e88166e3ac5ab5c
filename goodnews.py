"""Good News, Everyone! Context driven entity-aware captioning for news images (Biten et al. 2019).

Names are too rare to learn, so a caption is written in two stages. An LSTM that attends to the
photo's regions and the article's sentences writes a template, with a tag for each name. Then each
tag is filled with a name from the article, found through the same attention over sentences.

    photo   -> ResNet -> I_f -> attention -> I_t --+
                                                   +-> LSTM -> PERSON_ taught in ORG_
    article -> GloVe --> A_f -> attention -> A_t --+                     |
       |                            β_t                                  v
       +------- entities ------------+------> insertion -> Einstein taught in Princeton

Shapes: B samples, K image regions of C channels, M sentences of D GloVe dimensions, T words in a
caption, N words in a whole batch, H hidden units, V words in the vocabulary.

    python goodnews.py train --encoding tbb
    python goodnews.py eval --insertion att-mean
    python goodnews.py caption --image photo.jpg --article story.txt
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_sequence

import data
import metrics
from data import BOS, EOS, FIRST_TAG, FIRST_WORD, PAD, UNK, Entity, Tag, Vocabulary
from support import cli, commands, devices, explaining, options, speed
from support.beam import beam_search, select
from support.console import UserError, run_command
from support.options import option
from support.prepared import Corpus, Text
from support.reports import Caption
from support.runs import Run

# ---- Configuration (§4.4) -------------------------------------------------------------------


@dataclass(frozen=True)
class Config(options.Checked):
    """The defaults, but for `rescale`, are the paper's or else its released code's."""

    encoding: str = option(
        "tbb", "of a sentence; none ignores the article", choices=("avg", "wavg", "tbb", "none")
    )
    templates: bool = option(True, "write tags for names; without, the paper's No-NE row")
    image: bool = option(True, "attend to the image")
    rescale: bool = option(True, "scale sentence vectors to unit variance; the paper does not")
    sif_a: float = option(1e-3, "a in the weight a / (a + tf)", low=1e-9)
    sentences: int = option(55, "rows for an article; the last is the mean of the rest")
    max_length: int = option(31, "words in a template, at most", high=5000)
    min_count: int = option(4, "rarer words are left out of the vocabulary")
    max_words: int = option(100_000, "words in the vocabulary, at most")
    hidden: int = option(512, "width of the LSTM, the embeddings and the attention", high=16384)
    dropout: float = option(0.2, "on the LSTM's output", low=0, high=0.99)
    batch_size: int = option(32, "samples in a step, over all processes")
    learning_rate: float = option(0.002, "for Adam", low=1e-12)
    decay: float = option(0.8, "factor on the learning rate", low=1e-3, high=1)
    decay_after: int = option(10, "epochs before the decay starts", low=0)
    decay_every: int = option(8, "epochs between decays")
    epochs: int = option(150, "passes over the training split, at most")
    patience: int = option(0, "stop after this many epochs with no gain; 0 never does", low=0)
    seed: int = option(0, "for the weights, the order, dropout and crops", low=0)


PRESETS = {
    "demo": Config(hidden=96, batch_size=16, epochs=14),
    "small": Config(hidden=192, decay=0.7, decay_after=3, decay_every=1, epochs=9),
    "paper": Config(),
}


@dataclass(frozen=True)
class Decoding(options.Checked):
    insertion: str = option(
        "auto", "how tags are filled; auto is att, or ctx for a model that reads no article",
        choices=("auto", "rand", "ctx", "att", "att-mean", "none"),
    )  # fmt: skip
    gold_templates: bool = option(False, "fill the reference's own template")
    beam: int = option(1, "beam width; 1 is greedy", high=1000)


# ---- Article encoding (§4.2) ----------------------------------------------------------------


def average(vectors: Tensor) -> Tensor:
    """A_avg = (1/n) Σ_i w_i, over the GloVe vectors (n, D) of a sentence's n words."""
    return vectors.mean(0)  # (D,)


def sif_weight(tf: Tensor, a: float = 1e-3) -> Tensor:
    """Smoothed inverse frequency, p(w) = a / (a + tf(w)): near 1 for a rare word, 0 for 'the'."""
    return a / (a + tf)


def weighted_average(vectors: Tensor, tf: Tensor, a: float = 1e-3) -> Tensor:
    """A_wavg = (1/n) Σ_i p(w_i) w_i, where tf (n,) holds the words' relative frequencies."""
    return average(sif_weight(tf, a)[:, None] * vectors)  # (D,)


def sentence_vectors(text: Text, glove: Tensor, weights: Tensor | None = None) -> Tensor:
    """`average`, or with `weights` for the lexicon `weighted_average`, of every sentence in one
    kernel that never copies the words' vectors."""
    words = torch.from_numpy(text["word"].astype(np.int64))
    starts = torch.from_numpy(np.flatnonzero(text["sentence"]))  # (M,)
    p = None if weights is None else weights[words]
    sums = F.embedding_bag(words, glove, starts, mode="sum", per_sample_weights=p)  # (M, D)
    return sums / starts.diff(append=torch.tensor([len(words)]))[:, None]


def first_component(second_moment: Tensor) -> Tensor:
    """The first right singular vector u of the matrix A of all training sentences.

    A = UΓVᵀ gives AᵀA = VΓ²Vᵀ, so u is the top eigenvector of AᵀA. That is only (D, D), and can
    be summed a few sentences at a time.
    """
    # Differs from the paper: it says PCA, but as in Arora et al. the mean is not subtracted.
    vectors: Tensor = torch.linalg.eigh(second_moment).eigenvectors  # by rising eigenvalue
    return vectors[:, -1]  # (D,)


def remove_first_component(sentences: Tensor, u: Tensor) -> Tensor:
    """Tough-to-beat baseline: A_tbb = A_wavg - (A_wavg · u) u.

    All sentences share one large direction u, mostly syntax and common words.
    What is left after removing it is what tells them apart.
    """
    return sentences - (sentences @ u)[..., None] * u  # (M, D)


def limit_sentences(sentences: Tensor, rows: int = 55) -> Tensor:
    """§4.4: past 54 sentences, row 55 is the mean of the rest."""
    if len(sentences) <= rows:
        return sentences
    return torch.cat([sentences[: rows - 1], sentences[rows - 1 :].mean(0, keepdim=True)])


class Fitted(NamedTuple):
    """What the training split fixes before training starts. It is stored in the checkpoint."""

    words: list[str]  # the vocabulary
    word_vectors: Tensor  # (V, D): its GloVe vectors, for `ctx`; zeros for tags
    image_dim: int  # C, or 0 without images
    tf: dict[str, float]  # each word's relative frequency in the articles; empty for `avg`
    component: Tensor  # (D,): u for `tbb`, else zeros, which remove nothing
    scale: float


def _lexicon_weights(tf: dict[str, float], lexicon: list[str], a: float) -> Tensor:
    return sif_weight(torch.tensor([tf.get(word, 0.0) for word in lexicon]), a)


def fit(config: Config, corpus: Corpus) -> Fitted:
    """Count words, and in one pass over the training sentences find u and the scale."""
    lexicon, glove = corpus.lexicon, torch.from_numpy(corpus.vectors)
    if not (width := glove.shape[1]):
        raise UserError(f"{corpus.parts['spacy']} has no word vectors. Give some with --vectors.")
    counts = data.count_words(corpus, "caption", in_entities=not config.templates)
    words = data.common_words(lexicon, counts, config.min_count, config.max_words)

    tf, u, scale = {}, torch.zeros(width, dtype=torch.float64), 1.0
    if config.encoding in ("wavg", "tbb"):
        counts = data.count_words(corpus, "article")
        shares = (counts / counts.sum()).tolist()
        tf = {word: share for word, share in zip(lexicon, shares, strict=True) if share}
    if config.encoding != "none":
        weights = _lexicon_weights(tf, lexicon, config.sif_a)  # an empty tf gives 1s: `avg`
        second_moment, total, count = u.new_zeros(width, width), u.new_zeros(width), 0
        for text in corpus.training_texts("article", label="Fitting the encoding"):
            A = sentence_vectors(text, glove, weights)
            second_moment, total, count = second_moment + A.T @ A, total + A.sum(0), count + len(A)
        u = first_component(second_moment) if config.encoding == "tbb" else u
        # Differs from the paper: tbb vectors are so short that attention learns slowly, so every
        # encoding is scaled to unit variance.
        mean_square = (second_moment.trace() - u @ second_moment @ u) / (count * width)
        variance = float(mean_square - remove_first_component(total / count, u).mean() ** 2)
        scale = variance**-0.5 if config.rescale and variance > 1e-9 else 1.0
    image_dim = corpus.parts["image_dim"] if config.image else 0
    return Fitted(words, data.word_vectors(words, corpus), image_dim, tf, u.float(), scale)


# ---- Batches --------------------------------------------------------------------------------


class Batch(NamedTuple):
    image: Tensor | None  # I_f: (B, K, C)
    sentences: Tensor | None  # A_f: (B, M, D)
    mask: Tensor | None  # (B, M): true for an article's own sentences
    captions: PackedSequence  # (N, 2): each word w_t with the next, w_t+1


class Collate:
    """Turns samples of any corpus into a Batch, with the model's own vocabulary and statistics."""

    def __init__(self, config: Config, fitted: Fitted, corpus: Corpus) -> None:
        self.config, self.corpus, self.vocabulary = config, corpus, Vocabulary(fitted.words)
        self.weights = _lexicon_weights(fitted.tf, corpus.lexicon, config.sif_a)  # 1s for `avg`
        self.component, self.scale = fitted.component, fitted.scale
        self.lengths = corpus.lengths("caption").clip(max=config.max_length)  # to batch by

    def target(self, index: int) -> list[str]:
        text, lexicon = self.corpus.text(index, "caption"), self.corpus.lexicon
        if not self.config.templates:
            return [lexicon[word] for word in text["word"]]
        return data.template(text, lexicon)

    def article(self, index: int) -> Tensor:
        """A_f: (M, D)."""
        glove = torch.from_numpy(self.corpus.vectors)
        sentences = sentence_vectors(self.corpus.text(index, "article"), glove, self.weights)
        sentences = self.scale * remove_first_component(sentences, self.component)
        return limit_sentences(sentences, self.config.sentences)

    def __call__(self, indices: np.ndarray) -> Batch:
        targets = [self.target(i)[: self.config.max_length] for i in indices]
        captions = data.pack(targets, self.vocabulary)
        if self.config.encoding == "none":
            return Batch(None, None, None, captions)
        articles = [self.article(i) for i in indices]
        lengths = torch.tensor([len(article) for article in articles])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        return Batch(None, pad_sequence(articles, batch_first=True), mask, captions)


# ---- Template generation (§4.1) -------------------------------------------------------------


class Source(NamedTuple):
    """What one attention reads: the image's K regions, or the article's M sentences."""

    features: Tensor  # (B, K, C) or (B, M, D)
    keys: Tensor  # (B, K or M, H): the same at every step, so projected once
    mask: Tensor | None


class AdditiveAttention(nn.Module):
    """θ_tj = v · tanh(W_f f_j + W_h h_t-1);  β_t = softmax(θ_t);  result = Σ_j β_tj f_j."""

    # Differs from the paper: it says only "a fully connected layer", but that alone would add the
    # same term in h to every θ_tj, which the softmax ignores. This is Show, Attend and Tell's.
    def __init__(self, feature_dim: int, hidden: int) -> None:
        super().__init__()
        self.key = nn.Linear(feature_dim, hidden)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Linear(hidden, 1, bias=False)

    def source(self, features: Tensor, mask: Tensor | None = None) -> Source:
        keys = self.key(features)
        return Source(features.to(keys.dtype), keys, mask)  # under autocast, cast once too

    def forward(self, h: Tensor, source: Source) -> tuple[Tensor, Tensor]:
        theta = self.score(torch.tanh(source.keys + self.query(h)[:, None]))[..., 0]  # (B, M)
        if source.mask is not None:
            theta = theta.masked_fill(~source.mask, -torch.inf)
        beta = theta.softmax(-1)  # over the sentences of each article, never over the batch
        return (beta[:, None] @ source.features)[:, 0], beta  # (B, D), (B, M)


def lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The next (h, c), from the cell c (B, H) and gates = W [input; h] + b of shape (B, 4H)."""
    write, keep, candidate, show = gates.float().chunk(4, -1)  # c must not round at each step
    c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * c.tanh(), c


State = tuple[Tensor, ...]  # h and c: (B, H) each
Memory = tuple[Source | None, Source | None]  # the image and the article
Attention = tuple[Tensor | None, Tensor | None]  # over the image's regions, and β over sentences


class GoodNews(nn.Module):
    needs_vectors = True

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config, self.fitted, self.vocabulary = config, fitted, Vocabulary(fitted.words)
        H, V, C = config.hidden, len(self.vocabulary), fitted.image_dim
        D = 0 if config.encoding == "none" else len(fitted.component)
        self.embedding = nn.Embedding(V, H)  # W_e
        # Differs from the paper, which gives no first state: a linear map of the pooled image.
        self.initial_state = nn.Linear(C, 2 * H) if C else None
        self.image_attention = AdditiveAttention(C, H) if C else None
        self.sentence_attention = AdditiveAttention(D, H) if D else None
        # The LSTM's W [x_t; I_t; A_t; h_t-1] in two parts: the first needs no earlier step.
        self.word_gates = nn.Linear(H, 4 * H)
        self.context_gates = nn.Linear(C + D + H, 4 * H, bias=False)
        self.dropout = speed.Dropout(config.dropout)
        self.output = nn.Linear(H, V)  # W_ie

    def collate(self, corpus: Corpus) -> Collate:
        return Collate(self.config, self.fitted, corpus)

    def encode(self, batch: Batch, rows: Tensor) -> tuple[State, Memory]:
        """The first state and what the attentions read, for these rows of the batch."""
        I_f, A_f, mask = select(batch[:3], rows)
        regions = self.image_attention.source(I_f) if self.image_attention else None
        article = self.sentence_attention.source(A_f, mask) if self.sentence_attention else None
        if self.initial_state:
            state = self.initial_state(I_f.mean(1))  # (B, 2H)
        else:
            state = self.output.weight.new_zeros(len(rows), 2 * self.config.hidden)
        return state.chunk(2, -1), (regions, article)

    def embed(self, words: Tensor) -> Tensor:
        """x_t = W_e w_t, as its share of the LSTM's gates."""
        return self.word_gates(self.embedding(words))  # (N, 4H)

    def step(
        self, x: Tensor, state: State, memory: Memory, W: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, State, Attention]:
        """o_t = LSTM([x_t; I_t; A_t]), where x comes from `embed` and W is `context_gates`."""
        (h, c), (regions, article) = state, memory
        context, alpha, beta = [], None, None
        if self.image_attention:
            I_t, alpha = self.image_attention(h, regions)  # I_t = Att(h_t-1, I_f)
            context.append(I_t)
        if self.sentence_attention:
            A_t, beta = self.sentence_attention(h, article)  # A_t = Σ_j β_tj A_fj
            context.append(A_t)
        h, c = lstm_step(x + W(torch.cat([*context, h], -1)), c)
        return h, (h, c), (alpha, beta)

    def follow(self, batch: Batch) -> tuple[Tensor, list[Attention]]:
        """Run along the batch's captions. Returns o_t (N, H) for each word, and the attention."""
        words, sizes, longest_first, _ = batch.captions
        assert longest_first is not None
        state, memory = self.encode(batch, longest_first)
        outputs, attention = [], []
        # W's gradient is one product over all steps, not one for each.
        embedded, W = speed.shared_linear(self.context_gates, self.embed(words[:, 0]))
        for x in embedded.split(sizes.tolist()):
            if len(x) < len(state[0]):  # finished captions are the last rows: drop them
                state, memory = select((state, memory), slice(len(x)))
            output, state, weights = self.step(x, state, memory, W)
            outputs.append(output)
            attention.append(weights)
        return torch.cat(outputs), attention

    def forward(self, batch: Batch) -> Tensor:
        """L = -Σ_t log softmax(W_ie o_t)[w_t+1], summed over the batch."""
        o, target = self.dropout(self.follow(batch)[0]), batch.captions.data[:, 1]
        # The output layer is one product, over real words only.
        return -speed.log_probability(o, self.output.weight, self.output.bias, target).sum()

    def next_word(self, _: int, word: Tensor, state: State, memory: Memory) -> tuple[Tensor, State]:
        """One step of decoding: log-probabilities (B, V), without what a caption never shows."""
        output, state, _attention = self.step(self.embed(word), state, memory, self.context_gates)
        log_probs = self.output(output).float().log_softmax(-1)
        log_probs[:, [PAD, BOS, UNK]] = -torch.inf  # Differs from the paper: UNK is never written.
        if not self.config.templates:
            log_probs[:, FIRST_TAG:FIRST_WORD] = -torch.inf
        return log_probs, state

    def generate(self, batch: Batch, beam: int = 1) -> list[list[int]]:
        rows = torch.arange(int(batch.captions.batch_sizes[0]), device=devices.device_of(self))
        start, length = torch.full_like(rows, BOS), self.config.max_length
        search = partial(beam_search, end=EOS, max_length=length, beam=beam)
        return search(self.next_word, start, *self.encode(batch, rows))

    def attention(self, batch: Batch, templates: Sequence[list[str]]) -> list[Tensor | None]:
        """The weights at the step that wrote each word: (B, T + 1, K) and β (B, T + 1, M)."""
        packed = data.pack(templates, self.vocabulary)
        batch = devices.to_device(batch._replace(captions=packed), devices.device_of(self))
        _, steps = self.follow(batch)
        return [None if w[0] is None else data.unpack(w, packed) for w in zip(*steps, strict=True)]


# ---- Named entity insertion (§4.3) ----------------------------------------------------------


def insert(template: list[str], entities: Sequence[Entity], scores: Tensor) -> list[str | Entity]:
    """Fill the tag at step t with the entity of that tag whose scores[t] is highest.

    Scores are (T, entities), or (entities,) if the same at every step. Entities of one sentence
    score the same, and the first of them wins.
    """
    # Differs from the paper: a name repeats only when no other is left, and a tag that the article
    # cannot fill is dropped.
    filled: list[str | Entity] = []
    used: set[str] = set()
    for word, row in zip(template, scores.expand(len(template), -1).tolist(), strict=True):
        if not isinstance(word, Tag):
            filled.append(word)
        elif candidates := [j for j, entity in enumerate(entities) if entity.tag == word.name]:
            unused = [j for j in candidates if entities[j].text not in used]
            best = entities[max(unused or candidates, key=row.__getitem__)]
            used.add(best.text)
            filled.append(best)
        else:
            filled.append("")
    return filled


def random_scores(entities: Sequence[Entity], rng: random.Random) -> Tensor:
    """RandIns: any entity with the right tag."""
    return torch.tensor([rng.random() for _ in entities])


def context_scores(template: Tensor, sentences: Tensor, entities: Sequence[Entity]) -> Tensor:
    """CtxIns: the cosine between an entity's sentence and the template, both as GloVe averages."""
    cosines = F.cosine_similarity(sentences, template.sum(0, keepdim=True))  # (M,)
    return cosines[[entity.sentence for entity in entities]]


def attention_scores(beta: Tensor, entities: Sequence[Entity], mean: bool = False) -> Tensor:
    """AttIns: β_t (T, M) of an entity's sentence, at the step t that wrote the tag."""
    # Differs from the paper: `mean` is our att-mean. β_t is trained to find the right sentence only
    # where the next word depends on it, which a tag seldom does; its mean over t is steadier.
    if mean:
        beta = beta.mean(0).expand_as(beta)
    return beta[:, [min(entity.sentence, beta.shape[1] - 1) for entity in entities]]


def _resolve(decoding: Decoding, config: Config) -> Decoding:
    if not config.templates and (decoding.gold_templates or decoding.insertion != "auto"):
        raise UserError("This model writes no templates. Drop --insertion and --gold-templates.")
    if decoding.insertion.startswith("att") and config.encoding == "none":
        raise UserError("This model has no attention over sentences. Give --insertion ctx or rand.")
    usual = "att" if config.encoding != "none" and config.templates else "ctx"
    return replace(decoding, insertion=decoding.insertion.replace("auto", usual))


def fill(
    model: GoodNews, corpus: Corpus, index: int, template: list[str], beta: Any, how: Decoding
) -> Caption:
    """Stage two for one sample."""
    article, gold = corpus.text(index, "article"), corpus.text(index, "caption")
    entities, record = data.entities(article, corpus.lexicon), corpus.record(index)
    if how.insertion == "none":  # the paper's Table 2 scores templates against templates
        reference = data.detokenize(data.template(gold, corpus.lexicon))
        return data.finish(template, template, [], reference)
    if how.insertion == "rand":  # seeded by the sample, so that its batch makes no difference
        scores = random_scores(entities, random.Random(f"{model.config.seed} {record['id']}"))
    elif how.insertion == "ctx":
        glove, ids = torch.from_numpy(corpus.vectors), model.vocabulary.encode(template)
        words = model.fitted.word_vectors[ids]
        if how.gold_templates:  # these have words outside the vocabulary too
            words = glove[gold["word"][gold["tag"] == 0].tolist()]
        scores = context_scores(words, sentence_vectors(article, glove), entities)
    else:
        scores = attention_scores(beta[: len(template)], entities, how.insertion == "att-mean")
    return data.finish(template, insert(template, entities, scores), entities, record["caption"])


@torch.no_grad()
def predict(
    model: GoodNews, corpus: Corpus, indices: np.ndarray, decoding: Decoding = Decoding()
) -> list[Caption]:
    """Both stages, for these samples of a corpus."""
    how, collate, results = _resolve(decoding, model.config), model.eval().collate(corpus), []
    for samples, batch in data.in_order(model, corpus, indices, collate, how.beam):
        with devices.autocast(devices.device_of(model)):
            if how.gold_templates:
                templates = [collate.target(index) for index in samples]
            else:
                templates = list(map(model.vocabulary.decode, model.generate(batch, how.beam)))
            betas = model.attention(batch, templates)[1] if "att" in how.insertion else None
        for row, (index, template) in enumerate(zip(samples, templates, strict=True)):
            beta = None if betas is None else betas[row]
            results.append(fill(model, corpus, index, template, beta, how))
    return results


# ---- Training (§4.4) ------------------------------------------------------------------------


def learning_rate(config: Config, epoch: int) -> float:
    """0.002, times 0.8 for every 8 epochs past the 10th."""
    decays = max(0, epoch - config.decay_after) // config.decay_every
    return config.learning_rate * config.decay**decays


def train(model: GoodNews, corpus: Corpus, run: Run) -> None:
    config, device = model.config, devices.device_of(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    network = run.resume(model, optimizer)  # the model, wrapped for several GPUs if there are any
    references = corpus.captions(corpus.split("val"))
    for epoch in run.epochs():
        model.train()
        optimizer.param_groups[0]["lr"] = learning_rate(config, epoch)
        for batch in data.training_batches(model, corpus, run, epoch):
            with devices.autocast(device):
                loss = network(batch) * run.weight  # the mean over captions
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.record(loss)
        captions = devices.joined([c.caption for c in predict(model, corpus, run.validation)])
        run.finish_epoch(metrics.cider(metrics.pair_up(references, captions)))


# ---- From a notebook, and from the command line ---------------------------------------------

METHOD = commands.Method(
    "goodnews", __doc__ or "", PRESETS, Decoding(), fit, Fitted, GoodNews, train, predict,
    data, metrics.score, explaining.by_sentence,
)  # fmt: skip
load = METHOD.load  # model = load("runs/..."), or load() for the latest run
caption = METHOD.caption  # caption(model, "The article's text.", "photo.jpg", beam=3)
main = partial(cli.main, METHOD)

if __name__ == "__main__":
    run_command(main)
