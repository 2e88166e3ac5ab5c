"""A pretrained language model, fine-tuned to write captions: BART (Lewis et al. 2020).

The papers' models learn English from captions alone. BART knows it already, and can spell any name
from BPE tokens. Its encoder reads the photo's K regions as extra tokens before the article's S.

    python -m experiments.pretrained train --data news.jsonl --preset small
"""

import json
import re
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import training
from data import Caption, Corpus, Indices
from experiments import hub
from support.base.messages import UserError, run_command
from support.decoding.repeats import without_loops
from training import option

BOS, PAD, EOS, UNK = range(4)  # BART's own, which are not data.py's


@dataclass(frozen=True, kw_only=True)
class Config(training.Settings):
    bart: str = option("facebook/bart-base", "its name on huggingface.co, or a folder")
    article_length: int = option(128, "BPE tokens of the headline and article", low=3, high=512)
    max_length: int = option(60, "BPE tokens in a caption, at most", high=1000)
    frozen_layers: int = option(3, "lowest encoder layers left as they are, for speed", low=0)
    dropout: float = option(0.0, "for training of several epochs", low=0, high=0.99)
    batch_size: int = option(8, "global batch size, over all GPUs")
    learning_rate: float = option(6e-5, "for AdamW; it decays linearly to 0", low=1e-12)
    warmup: int = option(30, "steps of learning-rate warm-up")
    epochs: int = option(1, "passes over the training split")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "bart", hub.located(self.bart))  # as the class is frozen


@dataclass(frozen=True)
class Decoding(training.Options):
    beam: int = option(1, "beam width; 1 is greedy", high=1000)
    no_repeat_ngram: int = option(8, "write no phrase of up to N words twice in a row", low=0)
    # BART invents most of its quotations, and puts them in a real person's mouth.
    quotations: bool = option(False, "let a caption open a quotation")


class Fitted(NamedTuple):
    image_dim: int  # or 0 without images
    architecture: str  # BART's sizes as JSON, so that a checkpoint opens without a download


class Batch(NamedTuple):
    image: Tensor | None  # the ResNet's regions, which the loader adds
    article: Tensor  # (B, S): BOS, the BPE tokens, EOS, and then PAD
    caption: Tensor  # (B, T): the same after one more EOS, where BART's decoder always starts


def make_batch(config: Config, corpus: Corpus, indices: Indices) -> Batch:
    stories = []
    for index in indices:
        texts = corpus.text(index, "headline"), corpus.text(index, "article")
        spelt = [data.spell(text[: config.article_length], corpus.lexicon) for text in texts]
        stories.append("\n\n".join(spelt).strip())
    encode = partial(hub.tokeniser(config.bart), padding=True, truncation=True, return_tensors="pt")
    articles = encode(stories, max_length=config.article_length).input_ids
    # A caption that is too long loses its EOS, so the model never learns to stop in mid-word.
    captions = encode(corpus.captions(indices)).input_ids[:, : 1 + config.max_length]
    return Batch(None, articles, F.pad(captions, (1, 0), value=EOS))


class Pretrained(nn.Module):
    def __init__(self, config: Config, fitted: Fitted) -> None:
        super().__init__()
        self.config = config
        self.fitted = fitted
        dropouts = dict(dropout=config.dropout, attention_dropout=0.0, activation_dropout=0.0)
        sizes = hub.library().BartConfig(**json.loads(fitted.architecture) | dropouts)
        self.bart = hub.library().BartForConditionalGeneration(sizes)
        encoder = self.bart.get_encoder()
        embeddings = encoder.embed_tokens, encoder.embed_positions, encoder.layernorm_embedding
        for part in (*embeddings, *encoder.layers[: config.frozen_layers]):
            part.requires_grad_(False)
        if fitted.image_dim:
            self.project = nn.Linear(fitted.image_dim, sizes.d_model, bias=False)
            nn.init.zeros_(self.project.weight)  # so that BART does not begin by reading noise

    def collate(self, corpus: Corpus) -> data.Collate:
        return partial(make_batch, self.config, corpus)

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        """For the encoder: BOS, the projected regions, and then the article."""
        tokens = self.bart.get_encoder().embed_tokens(batch.article)  # (B, S, H)
        mask = (batch.article != PAD).long()
        if batch.image is not None:
            regions = self.project(F.layer_norm(batch.image, batch.image.shape[-1:]))  # (B, K, H)
            tokens = torch.cat([tokens[:, :1], regions, tokens[:, 1:]], 1)  # (B, K + S, H)
            mask = F.pad(mask, (regions.shape[1], 0), value=1)
        return dict(inputs_embeds=tokens, attention_mask=mask)

    def forward(self, batch: Batch) -> Tensor:
        """-Σ_t log P(target_t) for each BPE token after BOS, summed over the batch."""
        output = self.bart(**self.inputs(batch), decoder_input_ids=batch.caption[:, :-1])
        logits = output.logits[:, 1:].flatten(0, 1).float()
        targets = batch.caption[:, 2:].flatten()
        return F.cross_entropy(logits, targets, ignore_index=PAD, reduction="sum")


def spell_out(config: Config, ids: list[int]) -> str:
    text = hub.spell_out(config.bart, ids)
    if len(ids) == config.max_length:
        text = text.rsplit(" ", 1)[0].rstrip(",;:")  # the limit may have cut the last word
    return text


@cache
def opening_quotes(name: str) -> tuple[list[int], list[list[int]]]:
    """The BPE tokens that open a quotation by themselves, and those that do so after another.

    The tokeniser spells a space as Ġ. It spells ‘ as âĢĺ, “ as âĢľ and the apostrophe ’ as âĢĻ, and
    cuts each after âĢ. So that token, like a straight ', opens a quotation only if it starts a
    word, as it does after a space, a bracket, a colon or a comma.
    """
    pairs = hub.tokeniser(name).get_vocab()

    def having(pattern: str) -> list[int]:
        return [number for pair, number in pairs.items() if re.search(pattern, pair)]

    apostrophe, gap = "('|âĢĻ|âĢ$)", "[Ġ(:,]"
    alone = having(f'"|âĢ[ĺľ]|{gap}{apostrophe}')
    at_the_start = product([BOS, *having(f"^Ġ?{gap}$")], having(f"^{apostrophe}"))
    cut_in_two = product(having("âĢ$"), having("^[ĺľ]"))
    return alone, [list(two) for two in (*at_the_start, *cut_in_two)]


@torch.no_grad()
def predict(model: Pretrained, corpus: Corpus, indices: Indices, how: Decoding) -> list[Caption]:
    model.eval()
    search = dict(num_beams=how.beam, no_repeat_ngram_size=0)  # else BART's own settings apply
    limits = dict(max_new_tokens=model.config.max_length, min_length=0, forced_eos_token_id=None)
    alone, in_twos = ([], []) if how.quotations else opening_quotes(model.config.bart)
    banned = dict(suppress_tokens=[BOS, PAD, UNK, *alone], bad_words_ids=in_twos or None)
    generate = partial(model.bart.generate, **search, **limits, **banned)
    results = []
    for samples, batch in data.eval_batches(model, corpus, indices, how.beam):
        with data.autocast(data.device_of(model)):
            written = generate(**model.inputs(batch), decoder_input_ids=batch.caption[:, :2])
        for index, ids in zip(samples, data.before_end(written[:, 2:], EOS), strict=True):
            article = corpus.spelt(index, "article")
            text = [without_loops(spell_out(model.config, ids), how.no_repeat_ngram, article)]
            entities = corpus.entities(index, "article")
            results.append(data.finish(text, text, entities, corpus.record(index)["caption"]))
    return results


def build(config: Config, corpus: Corpus) -> Pretrained:
    if hub.sizes(config.bart).model_type != "bart":
        raise UserError(f"{config.bart} is no BART. Give --bart one, such as {Config.bart}.")
    bart = hub.network("BartForConditionalGeneration", config.bart)
    image_dim = corpus.parts["image_dim"] if config.image else 0
    model = Pretrained(config, Fitted(image_dim, bart.config.to_json_string()))
    model.bart.load_state_dict(bart.state_dict())
    image = data.one_batch(model, corpus, [0]).image
    regions = 0 if image is None else image.shape[1]
    positions = bart.config.max_position_embeddings
    if max(regions + config.article_length, 2 + config.max_length) > positions:
        raise UserError(
            f"{config.bart} has {positions} positions, too few for the caption, or for the article "
            f"and {regions} regions. Lower --max-length or --article-length, or give --no-image."
        )
    return training.made_from(model, corpus)


def train(model: Pretrained, corpus: Corpus, run: training.Run) -> None:
    config = model.config
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    network = run.start(optimizer)
    for _ in run.epochs():
        for batch in run.batches():
            share = min(1, (run.step + 1) / config.warmup) * (1 - run.step / run.total_steps)
            optimizer.param_groups[0]["lr"] = config.learning_rate * share
            with data.autocast(run.device):
                loss = run.record(network(batch)) / len(batch.caption)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        cider = run.validate(predict(model, corpus, run.validation, run.decoding), with_loss=False)
        if cider >= run.best_cider:
            run.save_best()


def input_texts(model: Pretrained, corpus: Corpus, indices: Indices) -> list[str]:
    """For `eval --errors`: the opening of each article, as far as the model reads it."""
    articles = make_batch(model.config, corpus, indices).article
    return hub.tokeniser(model.config.bart).batch_decode(articles, skip_special_tokens=True)


CAPTIONER = training.Captioner(
    name="pretrained",
    description=__doc__,
    presets=dict(demo=Config(train_size=320), small=Config(), medium=Config(), paper=Config()),
    decoding=Decoding(),
    paper_decoding=dict(beam=1, no_repeat_ngram=0, quotations=True),
    init_keeps=("bart",),
    build=build,
    restore=lambda config, fitted: Pretrained(config, Fitted(**fitted)),
    train=train,
    predict=predict,
    reads_headline=lambda _: True,
    reads=input_texts,
    also_uses=(hub.__file__,),
)

if __name__ == "__main__":
    run_command(lambda: CAPTIONER.main(prog="python -m experiments.pretrained"))
