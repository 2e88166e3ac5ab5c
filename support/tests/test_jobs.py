"""Each flag of the decoding has one effect."""

from dataclasses import asdict, replace

import numpy as np

from support.runs.evaluating import write_captions
from support.runs.jobs import decoding_for
from support.tests.helpers import (
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    run,
    trained,
)


@both_models
def test_decoding_paper_turns_off_every_field_of_ours_and_a_flag_overrides_it(monkeypatch, paper):
    used, write = [], write_captions

    def noting(captioner, model, corpus, indices, decoding, *rest):
        used.append(decoding)
        return write(captioner, model, corpus, indices, decoding, *rest)

    run_folder = trained(paper)
    patch_everywhere(monkeypatch, "write_captions", noting)
    for more in ([], ["--tidy-names"]):
        run(paper, "eval", "--run", run_folder, "--decoding", "paper", *more)
    plain = paper.Decoding(no_repeat_ngram=0, tidy_names=False, close_holes=False)
    assert used == [plain, replace(plain, tidy_names=True)]
    assert decoding_for(paper.CAPTIONER, asdict(plain), "ours") == paper.Decoding()


@both_models
def test_each_field_of_the_decoding_switches_only_its_own_step(monkeypatch, paper):
    steps = set()

    def note(name, is_on=lambda *_: True):
        function = getattr(paper, name)

        def noting(*arguments, **named):
            steps.update([name] if is_on(*arguments, **named) else [])
            return function(*arguments, **named)

        monkeypatch.setattr(paper, name, noting)

    own_steps = {
        "no_repeat_ngram": {"block_repeats"},
        "tidy_names": {"with_full_names", "with_a_subject", "without_repeats"},
        "close_holes": {"close_holes"},
    }
    model, every = paper.load(trained(paper), "cpu"), set().union(*own_steps.values())
    note("block_repeats", lambda _, written, n, capitalised: n > 0)
    for name in every - {"block_repeats"}:
        note(name)
    for field, own in own_steps.items():
        steps.clear()
        off = type(getattr(paper.Decoding(), field))(0)
        paper.predict(model, demo_corpus(), np.arange(2), paper.Decoding(**{field: off}))
        assert steps == every - own
