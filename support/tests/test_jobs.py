"""Each flag of the decoding has one effect."""

from dataclasses import asdict, replace

from support.runs.evaluating import write_captions
from support.runs.jobs import decoding_for
from support.tests.helpers import (
    both_models,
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
    plain = paper.Decoding(**paper.CAPTIONER.paper_decoding)
    assert used == [plain, replace(plain, tidy_names=True)]
    assert decoding_for(paper.CAPTIONER, asdict(plain), "ours") == paper.Decoding()
