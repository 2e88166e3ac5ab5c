"""Good News, Everyone! Context driven entity-aware captioning for news images (Biten et al. 2019).

Names are too rare to learn, so a caption is written in two stages. An LSTM that attends to the
photo's regions and the article's sentences writes a template, in which each name is a tag: its
entity type, such as PERSON_ or GPE_ (a place). The sentence attention then picks a name for each.

    photo   -> ResNet -> I_f -> attention -> I_t --+
                                                   +-> LSTM -> PERSON_ taught in ORG_
    article -> GloVe --> A_f -> attention -> A_t --+                     |
       |                            β_t                                  v
       +------- entities ------------+------> insertion -> Einstein taught in Princeton

Shapes: B samples, K image regions of C channels, M sentences of D GloVe dimensions, N words in a
sentence, T steps in a caption, H hidden units, V words in the vocabulary. In the paper's setting
K = 49, C = 2048, D = 300 and H = 512. "§" and "Eq." refer to the paper.

    1. Configuration       4. Template generation     7. The commands
    2. Article encoding    5. Named entity insertion
    3. Batches             6. Training

    python goodnews.py train --encoding tbb
    python goodnews.py eval --insertion att-mean
    python goodnews.py caption --image photo.jpg --article story.txt

The first trains on a generated demo corpus. For your own corpus, add --data news.jsonl.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import training
from data import (
    BOS,
    EOS,
    FIRST_TAG,
    FIRST_WORD,
    PAD,
    UNK,
    Caption,
    Corpus,
    Entity,
    Filled,
    Indices,
    Tag,
    Text,
    Vocabulary,
)
from support.decoding import (
    beam_search,
    block_repeats,
    close_holes,
    with_fillable_opening,
    with_full_names,
    without_repeats,
)
from support.showing.explaining import by_sentence
from training import Fields, Numbers, UserError, option

# ---- 1. Configuration (§4.4) -----------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Config(training.Settings):
    """Each field is a flag of `train`, and Settings adds a few more, such as --seed and --no-image.
    The batch size and the epochs are from the paper's code. `rescale`, `max_words` and the choice
    of tbb are ours. The other defaults are the paper's."""

    encoding: str = option(
        "tbb",
        "a sentence's vector: average, weighted average or tough-to-beat baseline; or none",
        choices=("avg", "wavg", "tbb", "none"),
    )
    templates: bool = option(True, "write tags for names; without, names are ordinary words")
    rescale: bool = option(True, "scale sentence vectors to unit variance; the paper does not")
    sif_a: float = option(1e-3, "a in a word's weight, a / (a + its frequency)", low=1e-9)
    sentences: int = option(55, "sentence vectors, at most; the last averages all later ones")
    max_length: int = option(31, "tokens in a template, at most", high=5000)
    min_count: int = option(4, "rarer words are left out of the vocabulary")
    max_words: int = option(100_000, "words in the vocabulary, at most")
    hidden: int = option(512, "width of the LSTM, the embeddings and the attention", high=16384)
    dropout: float = option(0.2, "on the LSTM's output", low=0, high=0.99)
    batch_size: int = option(32, "global batch size, over all GPUs")
    learning_rate: float = option(0.002, "for Adam", low=1e-12)
    decay: float = option(0.8, "learning-rate decay: its factor", low=1e-3, high=1)
    decay_after: int = option(10, "epochs before --decay-every starts counting", low=0)
    decay_every: int = option(8, "epochs between decays")
    epochs: int = option(150, "passes over the training split, at most")


PRESETS = {  # `train --data` starts from paper, or from --preset. A flag overrides its field.
    "demo": Config(hidden=96, batch_size=16, epochs=6),
    "small": Config(hidden=192, decay=0.7, decay_after=3, decay_every=1, epochs=9),
    "medium": Config(hidden=192, max_words=8000, decay=0.4, decay_after=0, decay_every=1, epochs=2),
    "paper": Config(),
}


@dataclass(frozen=True)
class Decoding(training.Options):
    """Each field is a flag of `eval`. All but `gold_templates` are also flags of `caption`, and of
    `train` for its validation."""

    insertion: str = option(
        "auto",
        "fill tags at random, by context or by attention; auto is att, or ctx without an encoding",
        choices=("auto", "rand", "ctx", "att", "att-mean", "none"),
    )
    gold_templates: bool = option(False, "fill the ground-truth caption's template")
    beam: int = option(1, "beam width; 1 is greedy", high=1000)
    # Differs from the paper: the fields below are ours, and `--decoding paper` turns them all off.
    # Greedy decoding often loops, so we block repeated n-grams, doubled words and repeated names.
    no_repeat_ngram: int = option(2, "repeat no sequence of N words; 0 allows all", low=0)
    tidy_names: bool = option(True, "insert a person's full name, and no name twice")
    close_holes: bool = option(True, "drop the 'in' or 'and' before a tag that stays unfilled")
    temperature: float = option(0.0, "sample each word at this temperature; 0 is greedy", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature and self.beam > 1:
            raise UserError("Beam search does not sample. Give --beam 1, or drop --temperature.")


# ---- 2. Article encoding (§4.2), and the vocabulary ------------------------------------------


def average(vectors: Tensor) -> Tensor:
    """Eq. 3: A_avg = (1/N) Σ_i w_i, over the GloVe vectors (N, D) of a sentence's words."""
    return vectors.mean(0)  # (D,)


def sif_weight(tf: Tensor, a: float = 1e-3) -> Tensor:
    """Eq. 4: smoothed inverse frequency, p(w) = a / (a + tf(w)). It is near 1 for a rare word."""
    return a / (a + tf)


def weighted_average(vectors: Tensor, tf: Tensor, a: float = 1e-3) -> Tensor:
    """Eq. 4: A_wavg = (1/N) Σ_i p(w_i) w_i, where tf (N,) holds the words' relative frequencies."""
    return average(sif_weight(tf, a)[:, None] * vectors)  # (D,)


def encode_sentence(vectors: Tensor, tf: Tensor, config: Config) -> Tensor:
    """One sentence's word vectors (N, D) as one vector (D,)."""
    if config.encoding == "avg":
        return average(vectors)
    if config.encoding in ("wavg", "tbb"):  # tbb is completed in `Collate.article`
        return weighted_average(vectors, tf, config.sif_a)
    raise UserError(f"There is no encoding {config.encoding}. Add it to `encode_sentence`.")


def encode_text(text: Text, glove: np.ndarray | Tensor, tf: Tensor, config: Config) -> Tensor:
    """A row (M, D) for each sentence of a Text, a structured array of tokens. `glove` and `tf`
    have a row for each word of the lexicon: all the corpus's words, not only the vocabulary."""
    words = text["word"].astype(np.int64)
    lengths = [len(sentence) for sentence in data.sentences(text)]
    vectors = torch.as_tensor(glove[words])  # (tokens, D)
    sentences = zip(vectors.split(lengths), tf[words].split(lengths), strict=True)
    return torch.stack([encode_sentence(w, w_tf, config) for w, w_tf in sentences])


def first_component(second_moment: Tensor) -> Tensor:
    """Eq. 5: the first right singular vector u of the matrix A of all training sentences.

    A = UΓVᵀ gives AᵀA = VΓ²Vᵀ, so u is the top eigenvector of AᵀA. That is only (D, D), and can
    be summed a few sentences at a time.
    """
    # Differs from the paper: it says PCA, but as in Arora et al. 2017 the mean is not subtracted.
    vectors: Tensor = torch.linalg.eigh(second_moment).eigenvectors  # by rising eigenvalue
    return vectors[:, -1]  # (D,)


def remove_first_component(sentences: Tensor, u: Tensor) -> Tensor:
    """Eq. 5, the tough-to-beat baseline: A_tbb = A_wavg - (A_wavg · u) u.

    All sentences share one large direction u, mostly syntax and common words.
    What is left after removing it is what tells them apart.
    """
    return sentences - (sentences @ u)[..., None] * u  # (M, D)


def limit_sentences(sentences: Tensor, rows: int = 55) -> Tensor:
    """§4.4: row 55 is the mean of all the sentences after the 54th."""
    if len(sentences) <= rows:
        return sentences
    return torch.cat([sentences[: rows - 1], sentences[rows - 1 :].mean(0, keepdim=True)])


class Fitted(NamedTuple):
    """What is computed from the training split before training. It is stored in the checkpoint."""

    words: list[str]  # the vocabulary
    word_vectors: Tensor  # (V, D): its GloVe vectors, for `ctx`; zeros for tags
    image_dim: int  # C, or 0 without images
    tf: Numbers  # each word's relative frequency in the articles
    component: Tensor  # (D,): u for `tbb`, else zeros
    scale: float  # a factor on every sentence vector
    ignore_case: bool = False  # in `tf`. Only checkpoints of earlier releases count "The" apart.


def word_frequencies(corpus: Corpus) -> Numbers:
    """tf: each word's relative frequency in training articles. "The" counts as "the", as it has the
    same GloVe vector."""
    counts = data.count_words(corpus, "article")
    by_word: Counter[str] = Counter()
    for word, count in zip(corpus.lexicon, counts.tolist(), strict=True):
        by_word[word.lower()] += count
    total = by_word.total()
    return {word: count / total for word, count in by_word.items() if count}


def _frequencies(tf: Numbers, lexicon: list[str], ignore_case: bool = True) -> Tensor:
    """tf for each word of a lexicon: 0 for one that no training article has."""
    return torch.tensor([tf.get(word.lower() if ignore_case else word, 0.0) for word in lexicon])


def _fit_encoding(config: Config, corpus: Corpus, tf: Tensor) -> tuple[Tensor, float]:
    """u and the scale, in one pass over the training articles."""
    second_moment = torch.tensor(0.0)  # the first sum gives these two their shapes
    total = torch.tensor(0.0)
    count = 0
    for text in corpus.training_texts("article", label="Fitting the encoding"):
        A = encode_text(text, corpus.vectors, tf, config).double()  # many articles' sentences
        second_moment = second_moment + A.T @ A  # (D, D)
        total = total + A.sum(0)  # (D,)
        count += len(A)
    u = first_component(second_moment) if config.encoding == "tbb" else torch.zeros_like(total)

    # Differs from the paper: tbb vectors are so short that attention learns slowly, so every
    # encoding is scaled to unit variance. That is the mean square less the squared mean, over all
    # entries of A once u is removed. Removing u takes |Au|² from A's sum of squares.
    sum_of_squares = second_moment.trace() - u @ second_moment @ u
    mean = remove_first_component(total / count, u).mean()
    variance = float(sum_of_squares / (count * len(u)) - mean**2)
    scale = variance**-0.5 if config.rescale and variance > 1e-9 else 1.0
    return u.float(), scale


def fit(config: Config, corpus: Corpus) -> Fitted:
    """The vocabulary, the word frequencies, u and the scale, all from the training split."""
    if not corpus.vectors.size:
        raise UserError(f"{corpus.parts['spacy']} has no word vectors. Give --vectors or --spacy.")
    in_captions = data.count_words(corpus, "caption", in_entities=not config.templates)
    words = data.common_words(corpus.lexicon, in_captions, config.min_count, config.max_words)
    tf = word_frequencies(corpus)
    if config.encoding == "none":
        u, scale = torch.zeros(corpus.vectors.shape[1]), 1.0
    else:
        u, scale = _fit_encoding(config, corpus, _frequencies(tf, corpus.lexicon))
    image_dim = corpus.parts["image_dim"] if config.image else 0
    vectors = data.word_vectors(words, corpus)
    return Fitted(words, vectors, image_dim, tf, u, scale, ignore_case=True)


# ---- 3. Batches ------------------------------------------------------------------------------


class Batch(NamedTuple):
    image: Tensor | None  # I_f: (B, K, C). `data.read_batch` adds it.
    sentences: Tensor | None  # A_f: (B, M, D)
    mask: Tensor | None  # (B, M): true for an article's own sentences, false for padding
    caption: Tensor  # (B, T + 1): BOS, the template, EOS, then PAD


def _caption_ids(templates: Sequence[list[str]], vocabulary: Vocabulary) -> Tensor:
    return data.pad([np.hstack([BOS, vocabulary.encode(words), EOS]) for words in templates])


class Collate:
    """Turns samples of any corpus into a Batch, with the model's own vocabulary and statistics."""

    def __init__(self, config: Config, fitted: Fitted, corpus: Corpus) -> None:
        self.config = config
        self.corpus = corpus
        self.vocabulary = Vocabulary(fitted.words)
        self.tf = _frequencies(fitted.tf, corpus.lexicon, fitted.ignore_case)
        self.component = fitted.component
        self.scale = fitted.scale

    def target(self, index: int) -> list[str]:
        """The words that the LSTM should write. If you edit them, leave the `Tag` objects alone:
        a method such as `lower()` would turn a tag into a plain word."""
        text = self.corpus.text(index, "caption")
        if not self.config.templates:
            return [self.corpus.lexicon[word] for word in text["word"]]
        return data.template(text, self.corpus.lexicon)

    def article(self, index: int) -> Tensor:
        """Eq. 6: A_f, of shape (M, D)."""
        text = self.corpus.text(index, "article")
        sentences = encode_text(text, self.corpus.vectors, self.tf, self.config)
        if self.config.encoding == "tbb":
            sentences = remove_first_component(sentences, self.component)
        return limit_sentences(self.scale * sentences, self.config.sentences)

    def __call__(self, indices: Indices) -> Batch:
        targets = [self.target(index)[: self.config.max_length] for index in indices]
        caption = _caption_ids(targets, self.vocabulary)
        if self.config.encoding == "none":
            return Batch(None, None, None, caption)
        articles = [self.article(index) for index in indices]
        # Differs from the paper: an article is padded to the batch's longest, not to 55 rows.
        sentences = pad_sequence(articles, batch_first=True)  # (B, M, D)
        lengths = torch.tensor([len(article) for article in articles])
        mask = torch.arange(sentences.shape[1]) < lengths[:, None]
        return Batch(None, sentences, mask, caption)


# ---- 4. Template generation (§4.1) -----------------------------------------------------------


class KeysValues(NamedTuple):
    """What one attention reads: the image's K regions, or the article's M sentences."""

    features: Tensor  # f: (B, K, C) or (B, M, D)
    keys: Tensor  # W_f f: (B, K or M, H). It is the same at every step, so it is computed once.
    mask: Tensor | None


class AdditiveAttention(nn.Module):
    """Eq. 7: θ_tj = v · tanh(W_f f_j + W_h h_t-1) and β_t = softmax(θ_t). Eq. 6: Σ_j β_tj f_j."""

    # Differs from the paper: it says only "a fully connected layer", but that alone would add the
    # same term in h to every θ_tj, which the softmax ignores. We follow Xu et al. 2015 instead.
    # The sum over j also comes from there. The paper writes A_t = β_t * A_f.
    def __init__(self, feature_dim: int, hidden: int) -> None:
        super().__init__()
        self.key = nn.Linear(feature_dim, hidden)  # W_f
        self.query = nn.Linear(hidden, hidden, bias=False)  # W_h
        self.score = nn.Linear(hidden, 1, bias=False)  # v

    def source(self, features: Tensor, mask: Tensor | None = None) -> KeysValues:
        keys = self.key(features)
        return KeysValues(features.to(keys.dtype), keys, mask)  # bfloat16 on a GPU, as the keys are

    def forward(self, h: Tensor, source: KeysValues) -> tuple[Tensor, Tensor]:
        query = self.query(h)[:, None]  # (B, 1, H)
        theta = self.score(torch.tanh(source.keys + query))[..., 0]  # (B, M)
        if source.mask is not None:
            theta = theta.masked_fill(~source.mask, -torch.inf)
        beta = theta.softmax(-1)  # over the sentences of each article, never over the batch
        return (beta[:, None] @ source.features)[:, 0], beta  # (B, D), (B, M)


def lstm_step(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The next (h, c), from the cell c (B, H) and gates = W [input; h] + b of shape (B, 4H)."""
    gates = gates.float()  # in bfloat16, c would drift
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c.tanh(), c


State = tuple[Tensor, ...]  # h and c: (B, H) each
Memory = tuple[KeysValues | None, KeysValues | None]  # the image and the article
Attention = tuple[Tensor | None, Tensor | None]  # α over the image's regions, β over sentences


class GoodNews(nn.Module):
    """Stage one: an LSTM that writes a template while it attends to the image and the article."""

    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        self.vocabulary = Vocabulary(fitted.words)
        H = config.hidden
        V = len(self.vocabulary)
        C = fitted.image_dim
        D = 0 if config.encoding == "none" else len(fitted.component)
        self.embedding = nn.Embedding(V, H)  # W_e
        # Differs from the paper, which gives no first state: a linear map of the pooled image.
        self.initial_state = nn.Linear(C, 2 * H) if C else None
        self.image_attention = AdditiveAttention(C, H) if C else None
        self.sentence_attention = AdditiveAttention(D, H) if D else None
        # The LSTM's W [x_t; I_t; A_t; h_t-1] + b, as the word's part and the rest.
        self.word_gates = nn.Linear(H, 4 * H)
        self.context_gates = nn.Linear(C + D + H, 4 * H, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(H, V)  # W_ie

    def collate(self, corpus: Corpus) -> Collate:
        return Collate(self.config, self.fitted, corpus)

    def start(self, batch: Batch) -> tuple[State, Memory]:
        """The LSTM's first state, and what the two attentions will read."""
        state = self.output.weight.new_zeros(len(batch.caption), 2 * self.config.hidden)
        regions = article = None
        if self.image_attention:
            assert self.initial_state and batch.image is not None
            state = self.initial_state(batch.image.mean(1))  # (B, 2H)
            regions = self.image_attention.source(batch.image)
        if self.sentence_attention:
            assert batch.sentences is not None
            article = self.sentence_attention.source(batch.sentences, batch.mask)
        return state.chunk(2, -1), (regions, article)

    def advance(self, x_t: Tensor, state: State, memory: Memory) -> tuple[Tensor, State, Attention]:
        """Eq. 1: o_t = LSTM([x_t; I_t; A_t]), all (B, ...). One step, in training and decoding."""
        h, c = state
        regions, article = memory
        context = []
        alpha = beta = None
        if self.image_attention:
            I_t, alpha = self.image_attention(h, regions)  # Eq. 2: I_t = Att(h_t-1, I_f)
            context.append(I_t)
        if self.sentence_attention:
            A_t, beta = self.sentence_attention(h, article)  # Eq. 6, 7: A_t = Σ_j β_tj A_fj
            context.append(A_t)
        gates = self.word_gates(x_t) + self.context_gates(torch.cat([*context, h], -1))  # (B, 4H)
        h, c = lstm_step(gates, c)
        return h, (h, c), (alpha, beta)  # the output o_t is h_t

    def unroll(self, batch: Batch) -> tuple[Tensor, list[Attention]]:
        """Teacher forcing: feed in the true captions. Returns o_t (B, T, H) and the attention."""
        state, memory = self.start(batch)
        embedded = self.embedding(batch.caption[:, :-1])  # Eq. 1: x_t = W_e w_t, (B, T, H)
        outputs, attention = [], []
        for x_t in embedded.unbind(1):
            o_t, state, weights = self.advance(x_t, state, memory)
            outputs.append(o_t)
            attention.append(weights)
        return torch.stack(outputs, 1), attention

    def forward(self, batch: Batch) -> Tensor:
        """Eq. 1: L = -Σ_t log softmax(W_ie o_t)[w_t+1], summed over the batch."""
        outputs, _ = self.unroll(batch)
        logits = self.output(self.dropout(outputs)).flatten(0, 1)  # (B T, V)
        targets = batch.caption[:, 1:].flatten()  # w_t+1: (B T,)
        return F.cross_entropy(logits.float(), targets, ignore_index=PAD, reduction="sum")

    def next_word(self, _: int, word: Tensor, state: State, memory: Memory) -> tuple[Tensor, State]:
        """Log-probabilities (B, V) after `word` (B,). The step's number is unused."""
        o_t, state, _attention = self.advance(self.embedding(word), state, memory)
        log_probs = self.output(o_t).float().log_softmax(-1)
        log_probs[:, [PAD, BOS, UNK]] = -torch.inf  # Differs from the paper: UNK is never written.
        if not self.config.templates:
            log_probs[:, FIRST_TAG:FIRST_WORD] = -torch.inf  # the ids of all tags
        return log_probs, state

    def generate(
        self, batch: Batch, beam: int = 1, no_repeat_ngram: int = 0, temperature: float = 0.0
    ) -> list[list[int]]:
        """Each sample's template as ids, without BOS and EOS. The paper decodes greedily (§4.4)."""
        state, memory = self.start(batch)
        length = self.config.max_length
        written = batch.caption[:, :1]  # BOS: (B, 1)
        # `capitalised` marks the vocabulary's words that may be names.
        block = partial(block_repeats, n=no_repeat_ngram, capitalised=self.vocabulary.capitalised)
        if beam > 1:
            return beam_search(self.next_word, written[:, 0], state, memory, length, beam, block)
        for t in range(length):
            log_probs, state = self.next_word(t, written[:, -1], state, memory)
            log_probs = block(log_probs, written[:, 1:])
            if temperature:
                word = (log_probs / temperature).softmax(-1).multinomial(1)  # (B, 1)
            else:
                word = log_probs.argmax(-1, keepdim=True)
            written = torch.cat([written, word], 1)  # (B, t + 2)
            if (written == EOS).any(1).all():
                break
        return data.before_end(written[:, 1:])

    def attention(self, batch: Batch, templates: Sequence[list[str]]) -> list[Tensor | None]:
        """α (B, T, K) and β (B, T, M) at the step that wrote each word of these templates.
        `generate` does not keep its attention, so the LSTM is run again on its words."""
        caption = _caption_ids(templates, self.vocabulary)
        _, steps = self.unroll(batch._replace(caption=caption.to(batch.caption.device)))
        padding_mask = caption[:, 1:, None] != PAD  # (B, T, 1): false on padding
        results: list[Tensor | None] = []
        for weights in zip(*steps, strict=True):  # every step's α, then every step's β
            if weights[0] is None:  # the model has no such attention
                results.append(None)
            else:
                results.append(torch.stack(weights, 1).float().cpu() * padding_mask)
        return results


# ---- 5. Named entity insertion (§4.3) --------------------------------------------------------


def insert(template: list[str], entities: Sequence[Entity], scores: Tensor) -> Filled:
    """Fill the tag at step t with the entity of that tag whose scores[t] is highest.

    Scores are (T, entities), or (entities,) if the same at every step. Entities of one sentence
    score the same, and the first of them wins.
    """
    # Differs from the paper: a name repeats only when no other is left (--tidy-names then drops
    # it), and a tag that the article cannot fill is dropped.
    filled: Filled = []
    used: set[str] = set()
    for word, row in zip(template, scores.expand(len(template), -1).tolist(), strict=True):
        if not isinstance(word, Tag):
            filled.append(word)
        elif candidates := [j for j, entity in enumerate(entities) if entity.tag == word.name]:
            unused = [j for j in candidates if entities[j].text not in used]
            best = entities[max(unused or candidates, key=lambda j: row[j])]
            used.add(best.text)
            filled.append(best)
        else:
            filled.append("")
    return filled


def random_scores(entities: Sequence[Entity], rng: random.Random) -> Tensor:
    """RandIns: any entity with the right tag."""
    return torch.tensor([rng.random() for _ in entities])


def context_scores(template: Tensor, sentences: Tensor, entities: Sequence[Entity]) -> Tensor:
    """CtxIns: the cosine between an entity's sentence (M, D) and the template's words (T, D).
    A cosine ignores length, so the words' sum serves for their average."""
    cosines = F.cosine_similarity(sentences, template.sum(0, keepdim=True))  # (M,)
    return cosines[[entity.sentence for entity in entities]]


def attention_scores(beta: Tensor, entities: Sequence[Entity], mean: bool = False) -> Tensor:
    """AttIns: β_t (T, M) of an entity's sentence, at the step t that wrote the tag."""
    # Differs from the paper: `mean` is our att-mean. β_t is trained to find the right sentence only
    # where the next word depends on it, which a tag seldom does; its mean over t is steadier.
    if mean:
        beta = beta.mean(0).expand_as(beta)
    last_row = beta.shape[1] - 1  # it stands for all later sentences
    return beta[:, [min(entity.sentence, last_row) for entity in entities]]  # (T, entities)


def fill(
    model: GoodNews,
    corpus: Corpus,
    index: int,
    template: list[str],
    beta: Tensor | None,
    how: Decoding,
) -> Caption:
    """Stage two, for one sample: score the article's entities, and insert the best for each tag."""
    article = corpus.text(index, "article")
    gold = corpus.text(index, "caption")
    record = corpus.record(index)
    entities = data.entities(article, corpus.lexicon)
    if how.tidy_names:
        entities = with_full_names(entities)
    if how.insertion == "none":  # the paper's Table 2 scores templates against templates
        reference = data.detokenize(data.template(gold, corpus.lexicon))
        return data.finish(template, template, [], reference)
    if how.insertion == "rand":  # seeded by the sample, so that its batch makes no difference
        scores = random_scores(entities, random.Random(f"{model.config.seed} {record['id']}"))
    elif how.insertion == "ctx":
        words = model.fitted.word_vectors[model.vocabulary.encode(template)]
        if how.gold_templates:  # their words may be outside the vocabulary
            words = corpus.glove(gold[gold["tag"] == 0])  # tag 0: not in an entity
        averages = [average(corpus.glove(one)) for one in data.sentences(article)]
        scores = context_scores(words, torch.stack(averages), entities)
    elif how.insertion in ("att", "att-mean") and beta is not None:
        scores = attention_scores(beta[: len(template)], entities, how.insertion == "att-mean")
    else:
        raise UserError(f"There is no insertion {how.insertion}. Add it to `fill`.")
    if how.tidy_names:  # if the article cannot fill the first tag, another type of name does
        filled = insert(with_fillable_opening(template, entities), entities, scores)
        filled = without_repeats(filled)
    else:
        filled = insert(template, entities, scores)
    if how.close_holes:
        filled = close_holes(template, filled)
    return data.finish(template, filled, entities, record["caption"])


def _choose_insertion(decoding: Decoding, config: Config) -> Decoding:
    """Refuse what this model cannot do, and say what `auto` means for it."""
    if not config.templates and (decoding.gold_templates or decoding.insertion != "auto"):
        raise UserError("This model writes no templates. Drop --insertion and --gold-templates.")
    if decoding.insertion.startswith("att") and config.encoding == "none":
        raise UserError("This model has no attention over sentences. Give --insertion ctx or rand.")
    if decoding.insertion != "auto":
        return decoding
    can_attend = config.templates and config.encoding != "none"
    return replace(decoding, insertion="att" if can_attend else "ctx")


@torch.no_grad()
def predict(
    model: GoodNews, corpus: Corpus, indices: Indices, decoding: Decoding = Decoding()
) -> list[Caption]:
    """Both stages, for these samples of a corpus."""
    how = _choose_insertion(decoding, model.config)
    model.eval()
    collate = model.collate(corpus)
    results = []
    for samples, batch in data.eval_batches(model, corpus, indices, how.beam):
        with data.autocast(data.device_of(model)):
            if how.gold_templates:
                templates = [collate.target(index) for index in samples]
            else:
                generated = model.generate(batch, how.beam, how.no_repeat_ngram, how.temperature)
                templates = [model.vocabulary.decode(ids) for ids in generated]
            betas = None
            if how.insertion.startswith("att"):
                _, betas = model.attention(batch, templates)
        for row, index in enumerate(samples):
            beta = None if betas is None else betas[row]
            results.append(fill(model, corpus, index, templates[row], beta, how))
    return results


# ---- 6. Training (§4.4) ----------------------------------------------------------------------


def build(config: Config, corpus: Corpus) -> GoodNews:
    """A new model. The `train` command seeds PyTorch, calls this, and then calls `train`."""
    model = GoodNews(config, fit(config, corpus))
    return training.made_from(model, corpus)  # notes the corpus, for the checkpoint


def learning_rate(config: Config, epoch: int) -> float:
    """0.002, times 0.8 for every 8 epochs past the 10th."""
    decays = max(0, epoch - config.decay_after) // config.decay_every
    return config.learning_rate * config.decay**decays


def train(model: GoodNews, corpus: Corpus, run: training.Run) -> None:
    """The `run` shuffles the training split into batches, logs the losses and saves checkpoints."""
    config = model.config
    lengths = corpus.lengths("caption").clip(max=config.max_length)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    # `network` is the model, wrapped if there are several GPUs. --compile compiles the LSTM's step,
    # as the loop over a caption's words would be compiled again for every length.
    network = run.start(optimizer, to_compile="advance")
    for epoch in run.epochs():  # from 0, until config.epochs or config.patience runs out
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config, epoch)
        for batch in run.batches(lengths):  # each groups captions of similar length
            with data.autocast(run.device):  # bfloat16, on a GPU that has it
                loss_sum = run.record(network(batch))  # logs the loss, and scales it for multi-GPU
                loss = loss_sum / len(batch.caption)  # the mean over captions
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        cider = run.validate(predict(model, corpus, run.validation, run.decoding))
        if cider >= run.best_cider:
            run.save_best()


# ---- 7. The commands -------------------------------------------------------------------------


def restore(config: Config, fitted: Fields) -> GoodNews:
    return GoodNews(config, Fitted(**fitted))


CAPTIONER = training.Captioner(
    name="goodnews",
    description=__doc__,
    presets=PRESETS,
    decoding=Decoding(),
    paper_decoding=dict(
        beam=1, no_repeat_ngram=0, tidy_names=False, close_holes=False, temperature=0.0
    ),
    # The settings that cannot change when training starts from another run, with --init.
    init_keeps="encoding templates rescale sif_a min_count max_words".split(),
    build=build,
    restore=restore,
    train=train,
    predict=predict,
    needs_vectors=True,
    explain=by_sentence,
)
# The commands, from Python: `learn` is `train`. `training.Captioner` describes each.
learn = CAPTIONER.learn
load = CAPTIONER.load
evaluate = CAPTIONER.evaluate
caption = CAPTIONER.caption
main = CAPTIONER.main

if __name__ == "__main__":
    CAPTIONER.command()
