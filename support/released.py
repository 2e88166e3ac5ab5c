"""What programs written against earlier releases still import and call. Nothing here changes
what today's code computes, so a reader can pass it by.

Old import paths are served by `_Finder`, and a module that has lost names calls `keep` as it ends.
No class of the papers' files is changed. Their old methods belong to `data.OldMethods`, the last of
their base classes. Everything is imported only when it is first asked for.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec
from inspect import Signature, getmodule, isfunction, signature
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

_Fields = dict[str, Any]
# The Config fields of the first release, which are always part of a run folder's default name.
FIRST_FIELDS = frozenset(
    """article_length batch_size continuation copy_unknown decay decay_after decay_every
    decoder_layers drawn_cost dropout encoder_layers encoding entity_guide entity_length entity_tags
    epochs facts feed_forward glove heads headline hidden hold_switches image learning_rate
    max_length max_words min_count patience pointer position_lstm rescale samples seed self_critical
    self_critical_after sentences sif_a splice_cost temperature templates visual_selective warmup
    weight_decay""".split()
)
# The digest that a prepared folder records of the code that made it. Today's code gives the same
# results as the releases', unless it is edited, so its digest is replaced by theirs.
FIRST_CODE = "1b21d062033b5349"
SAME_CODE = {"3e4e5b82916e96e1": FIRST_CODE}


def _now(name: str) -> Any:
    """Today's "module:attribute", or "module:". One that starts with a dot is in this package."""
    return resolve_name(f"support{name}" if name[0] == "." else name)


# ---- Batches: GoodNews's were packed, and Visual News's listed their real tokens -------------


def _pack(captions: Sequence[list[str]], vocabulary: Any) -> Any:
    return _packed(_now("goodnews:_caption_ids")(captions, vocabulary))


def _packed(caption: Any) -> Any:
    """(B, T + 1) ids as packed pairs of a word and the next."""
    pairs = caption.unfold(1, 2, 1)
    lengths = (pairs[..., 1] != 0).sum(1).cpu()
    return _now("torch.nn.utils.rnn:pack_padded_sequence")(pairs, lengths, True, False)


def _padded(captions: Any) -> Any:
    if not hasattr(captions, "batch_sizes"):
        return captions
    pairs, _ = _now("torch.nn.utils.rnn:pad_packed_sequence")(captions, True)
    return _now("torch:cat")([pairs[:, :1, 0], pairs[..., 1]], 1)


def _unpacked(rows: Any, packed: Any) -> Any:
    return _now("torch.nn.utils.rnn:pad_packed_sequence")(packed._replace(data=rows), True)[0]


def _unpack(steps: Sequence[Any], packed: Any) -> Any:
    return _unpacked(_now("torch:cat")(list(steps)).float().cpu(), packed)


def _real(batch: Any) -> Any:
    return (batch.caption[:, 1:] != 0).flatten().nonzero()[:, 0]


class PackedBatch(NamedTuple):
    image: Any
    sentences: Any
    mask: Any
    captions: Any

    @property
    def caption(self) -> Any:
        return _padded(self.captions)


class TextBatch(NamedTuple):
    image: Any
    article: Any
    entities: Any
    caption: Any
    real: Any


def _old_batch(batch: Any) -> Any:
    fields = getattr(batch, "_fields", ())
    if fields == ("image", "sentences", "mask", "caption"):
        return PackedBatch(batch.image, batch.sentences, batch.mask, _packed(batch.caption))
    return TextBatch._make([*batch, _real(batch)]) if fields == TextBatch._fields[:4] else batch


def _new_batch(batch: Any) -> Any:
    return _now("goodnews:Batch")(*batch) if isinstance(batch, PackedBatch) else batch


def _replace_either(batch: Any, **changes: Any) -> Any:
    """_replace for both kinds of GoodNews batch, given captions in either form."""
    if "caption" in changes or "captions" in changes:
        caption = _padded(changes.pop("caption" if "caption" in changes else "captions"))
        old = isinstance(batch, PackedBatch)
        changes |= {"captions": _packed(caption)} if old else {"caption": caption}
    return type(batch)(**batch._asdict() | changes)


PackedBatch._replace = _replace_either  # type: ignore[method-assign, assignment]


@cache
def _text_collate() -> type:
    class TextCollate(_now("visualnews:Collate")):  # type: ignore[misc]
        __module__ = "data"  # so that it can be pickled
        __qualname__ = "TextCollate"

        def __call__(self, indices: Any) -> Any:
            return _old_batch(super().__call__(indices))

    return TextCollate


def _collate_old(collate: Any, indices: Any) -> Any:
    return _old_batch(collate(indices))


def _load_batches(
    corpus: Any,
    batches: Any,
    collate: Any,
    device: Any,
    with_images: bool = True,
    crop_seed: tuple[int, ...] = (),
) -> Any:
    collate = collate and partial(_collate_old, collate)
    load = _now("data:batches_of")
    return load(corpus, batches, collate, device, with_images, crop_seed)


def _epoch_batches(model: Any, corpus: Any, run: Any, epoch: int) -> Any:
    return run.epoch_batches(model, corpus, epoch)


def _training_batches(model: Any, corpus: Any, run: Any, epoch: int) -> Any:
    return map(_old_batch, run.epoch_batches(model, corpus, epoch))


def _in_order(model: Any, corpus: Any, indices: Any, collate: Any, beam: int) -> Any:
    pairs = _now("data:eval_batches")(model, corpus, indices, collate, beam)
    return ((samples, _old_batch(batch)) for samples, batch in pairs)


def _mean_loss(model: Any, corpus: Any, indices: Any) -> float:
    gather = _now(".training.devices:gather")
    total = _now("data:summed_losses")(model, corpus, indices)["loss"]
    return sum(gather(total)) / max(1, sum(gather(len(indices))))


def _single_sample(lexicon: Any, vectors: Any, texts: Any, image: Any, parts: Any) -> Any:
    import numpy as np

    path = str(image) if isinstance(image, str | Path) else ""
    record = json.dumps({"id": "", "caption": "", "image": path}).encode()
    spans = (0, 0), *_now("data:_spans")(texts), (0, len(record))
    samples = np.array([(*spans, 2, 0)], _now("data:SAMPLE"))
    arrays = vectors, np.concatenate(texts), samples, np.frombuffer(record, np.uint8)
    corpus = _now(".corpus.prepared:Corpus")
    return corpus(lexicon, *arrays, parts, {"name": "the article"}, new_photo=path or image)


class _TakesPacked:
    """With this base, GoodNews's Batch also takes and gives packed `captions`."""

    __slots__ = ()
    _replace = _replace_either
    captions = property(lambda self: _packed(self.caption))

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        if "captions" in named:
            named["caption"] = _padded(named.pop("captions"))
        return super().__new__(cls, *map(_padded, fields), **named)

    __new__.__signature__ = signature(PackedBatch.__new__)  # type: ignore[attr-defined]


class _ListsReal:
    __slots__ = ()
    real = property(_real)


# ---- GoodNews: encode, embed, step and follow are now start, advance and unroll --------------


def _todays(model: Any, name: str) -> Any:
    """The method as today's classes define it, past any that `_adopt` put in a subclass."""
    methods = (vars(kind).get(name) for kind in type(model).__mro__)
    return next(method for method in methods if method and method.__module__ != __name__)


def _with(model: Any, **layers: Any) -> Any:
    """A view of the model with other layers."""
    view = copy.copy(model)
    vars(view).update(layers)
    return view


def _encode(self: Any, batch: Any, rows: Any) -> Any:
    return _todays(self, "start")(self, _now(".training.beam:select")(_new_batch(batch), rows))


def _embed(self: Any, words: Any) -> Any:
    return self.word_gates(self.embedding(words))


def _step(self: Any, x: Any, state: Any, memory: Any, W: Any) -> Any:
    view = _with(self, word_gates=lambda gates: gates, context_gates=W)
    return _todays(self, "advance")(view, x, state, memory)


def _follow(self: Any, batch: Any) -> Any:
    words, sizes, longest_first, _ = batch.captions
    state, memory = self.encode(batch, longest_first)
    outputs, attention = [], []
    for x in self.embed(words[:, 0]).split(sizes.tolist()):
        state, memory = _now(".training.beam:select")((state, memory), slice(len(x)))
        output, state, weights = self.step(x, state, memory, self.context_gates)
        outputs.append(output)
        attention.append(weights)
    return _now("torch:cat")(outputs), attention


def _start_by_encode(self: Any, batch: Any) -> Any:
    rows = _now("torch:arange")(len(batch.caption), device=batch.caption.device)
    return self.encode(_old_batch(batch), rows)


def _advance_by_step(self: Any, x_t: Any, state: Any, memory: Any) -> Any:
    return self.step(self.word_gates(x_t), state, memory, self.context_gates)


def _unroll_by_follow(self: Any, batch: Any) -> Any:
    batch = _old_batch(batch)
    outputs, steps = self.follow(batch)
    columns = [
        each if each[0] is None else _unpacked(_now("torch:cat")(each), batch.captions).unbind(1)
        for each in zip(*steps, strict=True)
    ]
    return _unpacked(outputs, batch.captions), list(zip(*columns, strict=True))


def _next_word_by_embed(self: Any, _: int, word: Any, state: Any, memory: Any) -> Any:
    view = _with(self, embedding=self.embed, advance=partial(self.step, W=self.context_gates))
    return _todays(self, "next_word")(view, _, word, state, memory)


def _sentence_vectors(text: Any, glove: Any, weights: Any = None) -> Any:
    words = text["word"].tolist()
    vectors = glove[words] if weights is None else weights[words, None] * glove[words]
    sentences = vectors.split(list(map(len, _now("data:sentences")(text))))
    return _now("torch:stack")([sentence.mean(0) for sentence in sentences])


# ---- Visual News: the loss was worked out apart from the distribution ------------------------


def _distribution(self: Any, out: Any, memory: Any) -> Any:
    return _todays(self, "log_probabilities")(self, out, memory)[:, -1]


def _decode_by_distribution(self: Any, out: Any, memory: Any) -> Any:
    if out.x.shape[1] == 1:
        return self.distribution(out, memory)[:, None]
    return _todays(self, "log_probabilities")(self, out, memory)


def _mixture_at(target: Any, log_p: Any, switches: Any, a: Any, ids: Any) -> Any:
    """Eq. 18 over two words: the target, and any other."""
    which = [(words != target[:, None]).long() for words in ids]
    return _now("visualnews:mixture")(log_p[:, None].expand(-1, 2), switches, a, which)[:, 0]


def _log_probability(x: Any, weight: Any, bias: Any, target: Any) -> Any:
    F = _now("torch.nn.functional:")
    return -F.cross_entropy(F.linear(x, weight, bias).float(), target, reduction="none")


# ---- Old methods, and subclasses that override them ------------------------------------------


def _weights(self: Any) -> Any:
    return _now("goodnews:sif_weight")(self.tf * (self.config.encoding != "avg"), self.config.sif_a)


def _words(self: Any, index: int, ids: Any) -> Any:
    return self.vocabulary.decode(ids)


def _read_back_by_words(self: Any, index: int, ids: Any) -> Any:
    return self.words(index, ids), _todays(self, "read_back")(self, index, [])[1]


_METHODS: dict[str, _Fields] = {
    "GoodNews": dict(encode=_encode, embed=_embed, step=_step, follow=_follow),
    "VisualNews": dict(distribution=_distribution),
    "Collate": dict(weights=property(_weights), words=_words),
}


def _old_methods(kind: type) -> _Fields:
    return next((_METHODS[c.__name__] for c in kind.__mro__[::-1] if c.__name__ in _METHODS), {})


class _OldMethod(str):
    """Its name. It gives way to a layer of that name, which PyTorch keeps apart from attributes."""

    def __get__(self, instance: Any, kind: type) -> Any:
        stores = "_modules", "_parameters", "_buffers"
        is_layer = any(self in getattr(instance, store, ()) for store in stores)
        asker = sys._getframe(1).f_code.co_name  # PyTorch asks whether a name is still free
        is_new_layer = asker in ("add_module", "register_parameter", "register_buffer")
        if is_layer or is_new_layer or self not in _old_methods(kind):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self!r}")
        return _old_methods(kind)[self].__get__(instance, kind)


def _overrides(own: Any, name: str, old: Any) -> bool:
    """Whether a subclass's method replaces the old one, and does not merely share its name."""
    if not (isfunction(own) and isfunction(old)):
        return False
    ours, theirs = (list(signature(method).parameters) for method in (old, own))
    uses = set(own.__code__.co_names)
    if {"super", name} <= uses:
        return True
    return ours == theirs and (len(ours) > 2 or bool(uses & {name, "word_gates", "captions"}))


def _adopt(kind: type) -> None:
    """Send today's calls through the methods of a subclass that overrides the old ones."""
    own = vars(kind)
    if _now("data:OldMethods") in kind.__bases__:  # a class of the papers' files
        return
    old = {name for name, was in _old_methods(kind).items() if _overrides(own.get(name), name, was)}
    added: _Fields = {}
    if old & _METHODS["GoodNews"].keys() and not own.keys() & {"start", "advance", "unroll"}:
        added |= dict(start=_start_by_encode, advance=_advance_by_step, unroll=_unroll_by_follow)
        added |= dict(next_word=_next_word_by_embed) if "embed" in old else {}
    added |= dict(log_probabilities=_decode_by_distribution) if "distribution" in old else {}
    added |= dict(read_back=_read_back_by_words) if "words" in old else {}
    for name in added.keys() - own.keys():
        setattr(kind, name, added[name])
    if (plain := own.get("generate")) and len(signature(plain).parameters) <= 3:
        # Its generate(batch, beam) is not given the argument that came later.
        kind.generate = lambda self, batch, beam=1, no_repeat_ngram=0: plain(self, batch, beam)  # type: ignore[attr-defined]


# ---- The commands: a Method is now a Captioner, which builds and captions for itself ---------


class Method(NamedTuple):
    """It also has all that a Captioner has, and so serves wherever one is taken."""

    name: str
    description: str
    presets: _Fields
    decoding: Any
    fit: Callable[..., Any]
    fitted: Any
    model: Callable[..., Any]
    train: Callable[..., None]
    predict: Callable[..., Any]
    data: ModuleType
    score: Callable[..., _Fields]
    explain: Callable[..., Any] | None

    @property
    def shipped(self) -> None:
        return None

    @property
    def explains(self) -> bool:
        return self.explain is not None

    @property
    def also_uses(self) -> tuple[str, ...]:
        return (getattr(getmodule(self.model), "__file__", ""),)

    @property
    def build(self) -> Callable[[Any, Any], Any]:
        def build(config: Any, corpus: Any) -> Any:
            return self.model(config, self.fit(config, corpus))

        build.__module__ = self.fit.__module__  # whose code a run records
        return build

    def restore(self, checkpoint: _Fields) -> Any:
        restore = _now(".app.pipeline:restore")
        return restore(self.model, type(self.presets["paper"]), self.fitted, checkpoint)

    def load(self, run: str | Path | None = None, device: str = "auto") -> Any:
        return _now(".app.pipeline:load")(self, run, device)

    def caption(self, model: Any, article: str, image: Any = None, **rest: Any) -> Any:
        steps = self.predict, self.decoding, self.explain and partial(self.explain, self.data)
        return _now(".app.pipeline:caption")(*steps, model, article, image, **rest)


def _by_sentence(data: ModuleType, model: Any, corpus: Any, result: Any) -> Any:
    return _now(".app.explaining:by_sentence")(model, corpus, result)


def _by_token(data: ModuleType, model: Any, corpus: Any, result: Any) -> Any:
    return _now(".app.explaining:by_token")(model, corpus, result)


@cache
def _method(file: str, model: str, explain: Callable[..., Any] | None) -> Method:
    module = _now(f"{file}:")
    now = module.CAPTIONER
    kinds: Any = module.fit, module.Fitted, getattr(module, model)
    steps: Any = now.train, now.predict, _now("data:"), now.score, explain
    return Method(now.name, now.description, now.presets, now.decoding, *kinds, *steps)


@cache
def _baseline_methods() -> dict[str, Method]:
    baselines = _now("experiments.baselines:")
    shared = dict(description=baselines.__doc__, presets=baselines.PRESETS)
    return {
        name: _now("goodnews:METHOD")._replace(name=name, model=kind, **shared)
        for name, kind in baselines._DECODERS.items()
    }


def _given_method(name: str, passed: bool = True) -> Callable[..., Any]:
    """A function whose first parameter was `method`, which is now renamed or else dropped."""
    function = _now(name)

    def call(method: Any, *args: Any, **keywords: Any) -> Any:
        return function(*([method] if passed else []), *args, **keywords)

    first = signature(call).parameters["method"]
    rest = list(signature(function).parameters.values())[passed:]
    call.__signature__ = Signature([first, *rest])  # type: ignore[attr-defined]
    return call


def _textbook_generate(model: Any, batch: Any) -> Any:
    return _now("experiments.bench.textbook:goodnews_generate")(model, _new_batch(batch))


def _is_sitemap(url: str) -> bool:
    return bool(re.search(r"\.xml(\.gz)?(\?|$)|/sitemap[^/]*$", url))


def _with_sitemaps_opened(urls: list[str], visitor: Any, depth: int = 0) -> Any:
    for url in urls:
        if _is_sitemap(url) and depth < 3:
            listed = _now(".corpus.collecting:_visit")(url, {}, visitor, Path()).get("listed", [])
            yield from _with_sitemaps_opened(listed, visitor, depth + 1)
        else:
            yield url


def _data_main(description: str, prepare: Any, entities: Any, argv: Any = None) -> None:
    _now("data:main")(argv)


def _time_model(
    paper: ModuleType, corpus: Any, device: Any, batch_size: int, steps: int, compile: bool
) -> Any:
    time = _now("experiments.bench:time_captioner")
    return time(paper.METHOD, corpus, device, batch_size, steps, compile)


# ---- Where each name went -------------------------------------------------------------------


class _Later(partial[Any]):
    """A value that is made only when it is asked for."""


def _rows(table: str) -> list[list[str]]:
    return [row.split() for row in table.strip().splitlines()]


# Each row has an old package, today's, and the modules that went from one to the other.
_MOVED_MODULES = """
support      .app                 cli commands data_cli explaining figures page preparing stats
support      .training            beam checkpoints devices runs
support      .corpus              demo images prepared pretrained readers shards tables
experiments  experiments.bench    generated gpu textbook timed_commands
experiments  experiments.closest  candidates matching passages salience ship
experiments  experiments.course   exercises
experiments  experiments.plus     reranking
experiments  experiments.tables   consensus published spice study surnames
experiments  experiments.tell     roberta
"""
# Each row has today's module, and the old ones whose names it has.
_RENAMED_MODULES = """
data                 support.app.batches
metrics              support.console support.english support.reports
metrics              support.corpus.english support.corpus.treebank
.app.attention_page  support.app.page
.app.model_cli       support.app.cli
.app.pipeline        support.app.commands
.app.python_api      support.app.calls
.corpus.scraping     support.corpus.captions
.corpus.table_files  support.corpus.tables
.corpus.web_pages    support.corpus.pages
.released            support.initial support.sampling support.speed
.tests.helpers       support.testing
"""
# Each row has an old module, the place that now has some of its names, and those names. A place
# that ends in a dot is a package, and the names are its modules. "old=new" was renamed too.
_MOVED_NAMES = """
data        support.            data_cli devices prepared preparing pretrained
data        .app.preparing      prepare prepare_one
data        .corpus.articles    MAX_ARTICLE
data        .corpus.cleaning    clean HTML_BLOCK HTML_INLINE
data        .corpus.images      open_image
data        .corpus.prepared    Preparation
data        .training.runs      Run
metrics     support.            options pretrained
metrics     .corpus.predictions read_predictions warn_of_form
goodnews    support.            devices options speed
goodnews    support.app.        batches calls cli commands explaining
goodnews    data                Checkpoint Photo Run run_command
goodnews    .training.beam      beam_search select
visualnews  support.            devices initial options speed
visualnews  support.app.        batches calls cli commands explaining
visualnews  data                Checkpoint Photo Run run_command
visualnews  .training.beam      beam_search

experiments.baselines        collections.abc      Gates=Callable
experiments.bench            experiments.timed_commands  time_prepare time_scale
support.app.batches          data                 load_batches=batches_of in_order=eval_batches
support.app.batches          .training.loading    Batches
support.app.cli              data                 format_examples
support.corpus.english       experiments.passages AFTER_COMMA CLAUSE_OPENERS UNFINISHED
support.corpus.images        data                 shorter_side
support.corpus.predictions   metrics              check_lists
support.corpus.prepared      data                 Parts Text describe_parts
support.corpus.pretrained    data                 RESNETS describe_resnet load_resnet
support.corpus.pretrained    data                 fingerprint spacy_vectors
support.corpus.pretrained    metrics              find_spacy load_spacy
support.english              .corpus.cleaning     HTML_BLOCK HTML_INLINE
support.english              experiments.passages CLAUSE_OPENERS
support.explaining           collections.abc      Explain=Callable
support.figures              .training.curves     curves
support.files                metrics              cache_folder
support.options              data                 option flag check Checked add_flags given T=_T
support.preparing            .corpus.features     FEATURE_BATCH cache_features
support.readers              .corpus.articles     read_article
support.readers              .corpus.predictions  read_predictions
support.reports              data                 format_examples Caption
support.runs                 .training.folders    default_folder
support.sampling             .app.annotating      balanced screen=screen_sample
support.shards               .app.annotating      Annotate write_prepared
support.speed                torch.nn             Dropout
support.training.checkpoints data                 Model
support.training.devices     data                 autocast device_of full_precision to_device
support.training.devices     .training.loading    load_ahead
support.training.loading     data                 similar_batches
"""
_MOVED = {old: new for new, *olds in _rows(_RENAMED_MODULES) for old in olds}
_MOVED |= {f"{a}.{name}": f"{b}.{name}" for a, b, *names in _rows(_MOVED_MODULES) for name in names}
_GONE: dict[str, _Fields] = {  # the names that now have another form, and then those above
    "data": {
        "pack": _pack,
        "unpack": _unpack,
        "TextBatch": TextBatch,
        "TextCollate": _Later(_text_collate),
        "load_batches": _load_batches,
        "training_batches": _training_batches,
        "in_order": _in_order,
    },
    "goodnews": {
        "METHOD": _Later(_method, "goodnews", "GoodNews", _by_sentence),
        "sentence_vectors": _sentence_vectors,
    },
    "visualnews": {
        "METHOD": _Later(_method, "visualnews", "VisualNews", _by_token),
        "TextBatch": TextBatch,
        "mixture_at": _mixture_at,
    },
    "experiments.baselines": {"METHODS": _Later(_baseline_methods)},
    "experiments.bench": {"time_model": _time_model},
    "experiments.plus": {"METHOD": _Later(_method, "experiments.plus", "Plus", None)},
    "experiments.textbook": {
        "goodnews_loss": lambda model, batch: model(batch),
        "visualnews_loss": lambda model, batch: model(batch),
        "goodnews_generate": _textbook_generate,
    },
    "support.app.batches": {"training_batches": _epoch_batches, "mean_loss": _mean_loss},
    "support.cli": {"main": _Later(_given_method, ".app.model_cli:main")},
    "support.commands": {
        "Method": Method,
        "open_corpus": _Later(_given_method, ".app.pipeline:open_corpus", passed=False),
        "corpus_for": _Later(_given_method, ".app.pipeline:corpus_for", passed=False),
        "train": _Later(_given_method, ".app.pipeline:train"),
        "evaluate": _Later(_given_method, ".app.pipeline:evaluate"),
        "results": _Later(_given_method, ".app.pipeline:results"),
    },
    "support.corpus.addresses": {
        "is_sitemap": _is_sitemap,
        "with_sitemaps_opened": _with_sitemaps_opened,
    },
    "support.corpus.prepared": {"single_sample": _single_sample},
    "support.data_cli": {"main": _data_main},
    "support.explaining": {"by_sentence": _by_sentence, "by_token": _by_token},
    "support.initial": {"start_visual_news": lambda model: _now("visualnews:start_weights")(model)},
    "support.sampling": {
        "LENGTH": "caption outside 5 to 31 words",
        "SMALL": "image under 180 pixels",
        "SURPLUS": "more than its source's share",
    },
    "support.speed": {
        "shared_linear": lambda layer, x: (x, layer),
        "log_probability": _log_probability,
    },
    "support.stats": {"describe": lambda corpus, entities: _now(".app.stats:describe")(corpus)},
}
for _old, _place, *_names in filter(None, _rows(_MOVED_NAMES)):
    for _name in _names:
        _target = f"{_place}{_name}:" if _place[-1] == "." else f"{_place}:{_name.split('=')[-1]}"
        _GONE.setdefault(_old, {})[_name.split("=")[0]] = _Later(_now, _target)


def _home(module: str) -> ModuleType:
    return _now(f"{_MOVED.get(module, module)}:")


def _gone(module: str, name: str) -> Any:
    if name == "__all__":  # for `from module import *`
        return [known for known in {*dir(_home(module)), *_GONE[module]} if known[0] != "_"]
    if name not in _GONE.get(module, ()):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    found = _GONE[module][name]
    return found() if isinstance(found, _Later) else found


def keep(module: str) -> None:
    """Give a module, at its end, the names that it had in earlier releases."""
    if module not in _GONE or module not in sys.modules:  # a copy under another name
        return
    names = vars(sys.modules[module])
    names["__getattr__"] = partial(_gone, module)
    if module == "data":
        names["OldMethods"].__init_subclass__ = classmethod(_adopt)
        for name in (name for methods in _METHODS.values() for name in methods):
            setattr(names["OldMethods"], name, _OldMethod(name))
    # A named tuple can have no base class, so a subclass of Batch takes its name.
    base = {"goodnews": _TakesPacked, "visualnews": _ListsReal}.get(module)
    batch = names.get("Batch")
    if base and hasattr(batch, "_fields") and not {"captions", "real"} & set(dir(batch)):
        names["Batch"] = type(
            "Batch", (base, names["Batch"]), dict(__module__=module, __slots__=())
        )


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=name) if name in _MOVED else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> Any:
        """For `python -m` with an old name."""
        program = f"import runpy; runpy.run_module({_MOVED[name]!r}, run_name=__name__)"
        return compile(program, name, "exec")

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Today's module itself, unless it has other old names or a name has another meaning."""
        name = module.__name__
        home = _home(name)
        gone = _GONE.get(name, {})
        if gone and (
            gone.keys() & vars(home).keys()
            or "__getattr__" in vars(home)
            or home.__name__ == __name__
        ):
            kept = [key for key in vars(home) if key not in gone and not key.startswith("__")]
            vars(module).update({key: getattr(home, key) for key in kept})
        else:
            module = sys.modules[name] = home
        if gone:
            vars(module)["__getattr__"] = partial(_gone, name)


sys.meta_path.append(_Finder())
