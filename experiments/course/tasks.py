"""The exercises and planted bugs, and where their functions are in a module's source."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from support.base.messages import UserError

ROOT = Path(__file__).resolve().parents[2]
MODULES = "goodnews.py", "visualnews.py", "training.py", "data.py", "metrics.py"


class Exercise(NamedTuple):
    file: str
    functions: str  # separated by spaces, as are the tests
    tests: str  # in test_all.py, without their test_
    task: str
    fault: tuple[str, str] | None = None  # the right code and the wrong; else the bodies go


EXERCISES = {  # from easy to hard, then the bugs
    "sif": Exercise(
        "goodnews.py",
        "sif_weight weighted_average",
        "average_and_sif_match_a_worked_example",
        "Weigh each word by its rarity, then average the sentence.",
    ),
    "row-55": Exercise(
        "goodnews.py",
        "limit_sentences",
        "row_55_is_the_mean_of_the_rest",
        "Cut sentences (M, D) to at most (rows, D), without losing the article's end.",
    ),
    "component": Exercise(
        "goodnews.py",
        "first_component remove_first_component",
        "first_component_is_the_first_singular_vector "
        "removing_the_first_component_matches_a_worked_example",
        "Find the direction that all sentences share, and project it out of (M, D) or one (D,). "
        "`torch.linalg.eigh` gives eigenvectors as columns, by rising eigenvalue.",
    ),
    "lstm": Exercise(
        "goodnews.py",
        "lstm_step",
        "lstm_step_equals_pytorchs_cell",
        "One LSTM step. The gates come in PyTorch's order: input, forget, candidate, output.",
    ),
    "additive-attention": Exercise(
        "goodnews.py",
        "AdditiveAttention.forward",
        "additive_attention_matches_its_formula additive_attention_ignores_padding",
        "From h (B, H) and a KeysValues, return the result and β. The source's mask may be None.",
    ),
    "tag-cleaning": Exercise(
        "visualnews.py",
        "clean_tags",
        "tag_cleaning_picks_the_most_frequent_entity_of_the_type",
        "A word that is a Tag becomes an Entity or ''. Other words stay.",
    ),
    "attention": Exercise(
        "visualnews.py",
        "attention",
        "attention_equals_pytorchs_own_with_any_mask",
        "Queries are (B, heads, T, H / heads). The source's mask may be None.",
    ),
    "aoa": Exercise(
        "visualnews.py",
        "AoA.forward",
        "aoa_gates_the_information_vector",
        "Eq. 3, for q (B, T, H). Return the gated result, and the weights that `self.attention` "
        "gives when it is passed `weigh`.",
    ),
    "visual-gate": Exercise(
        "visualnews.py",
        "VisualSelective.forward",
        "visual_gate_comes_from_the_mean_of_the_real_tokens",
        "Eq. 4 to 6, for w (B, S, H). `mask` (B, S) is false on padding. Return (B, S, H).",
    ),
    "insertion": Exercise(
        "goodnews.py",
        "attention_scores insert",
        "attention_insertion_follows_beta_at_the_step_that_wrote_the_tag "
        "insertion_goes_in_order_then_to_the_next_sentence_and_repeats_only_at_last "
        "entities_past_the_last_row_share_its_attention "
        "insertion_takes_an_article_with_no_entity_and_an_empty_template "
        "random_insertion_picks_every_entity_of_the_tag_and_no_other",
        "Score entities by β (or its mean over t), giving (T, entities), then fill the tags. "
        "Sentences past β's last row take that row. Repeat a name (the same text) only when no "
        "other is left. `Tag.name` is a tag's type, and a tag with no entity becomes ''.",
    ),
    "pointer": Exercise(
        "visualnews.py",
        "switch mixture",
        "pointer_mixture_matches_a_worked_example pointer_output_is_a_distribution_for_any_gates "
        "with_one_source_the_switch_is_the_papers_sigmoid pointer_mixes_every_step_at_once",
        "Eq. 16 to 18. The switches (..., 3) are a softmax over 0 and the two logits, in which a "
        "source that is not `nonempty` gets nothing. Without the entity guide there is one logit. "
        "`scatter_add` sums the attention over each word's places in a text.",
    ),
    "cider": Exercise(
        "metrics.py",
        "inverse_document_frequency tf_idf clipped_cosine cider_each",
        "cider_matches_a_worked_example cider_clips_counts_and_averages_over_references "
        "cider_takes_another_sigma_or_idf_and_a_blank_caption",
        "The length penalty is exp(-gap² / 2σ²). Clip only in the dot product, not in the norms.",
    ),
    "bug-1": Exercise(
        "goodnews.py",
        "AdditiveAttention.forward",
        "additive_attention_matches_its_formula additive_attention_ignores_padding",
        "A photo's caption depends on which other photos are in its batch.",
        (
            "theta.softmax(-1)  # over the sentences of each article, never over the batch",
            "theta.clamp(min=-1e9).softmax(0)",
        ),
    ),
    "bug-2": Exercise(
        "visualnews.py",
        "EncoderLayer.forward",
        "the_encoder_depends_on_the_image_only_through_the_visual_gate",
        "--no-visual-selective changes the number of parameters, and nothing that is computed.",
        ("w = self.visual_selective(w, mask, image)", "self.visual_selective(w, mask, image)"),
    ),
    "bug-3": Exercise(
        "visualnews.py",
        "VisualNews.probabilities",
        "the_vocabularys_distribution_is_a_softmax_and_the_mixture_sums_to_one",
        "The loss falls below zero, and the captions seldom copy a word.",
        (".float().softmax(-1)", ".float().exp()"),
    ),
    "bug-4": Exercise(
        "visualnews.py",
        "MultiHead._split",
        "multi_head_attention_equals_pytorchs_own",
        "Every shape is right, yet the attention is not PyTorch's.",
        (
            "x.unflatten(-1, (self.heads, -1)).transpose(1, 2)",
            "x.reshape(len(x), self.heads, x.shape[1], -1)",
        ),
    ),
    "bug-5": Exercise(
        "goodnews.py",
        "word_frequencies",
        "nothing_is_fitted_on_validation_or_test",
        "Changing the test split changes the trained model.",
        ('data.count_words(corpus, "article")', 'np.bincount(corpus.tokens["word"])'),
    ),
    "bug-6": Exercise(
        "goodnews.py",
        "limit_sentences",
        "row_55_is_the_mean_of_the_rest",
        "What a very long article says near its end makes almost no difference.",
        (".mean(0, keepdim=True)", ".mean().expand_as(sentences[:1])"),
    ),
}

GROUPS = {
    "bugs": [name for name, one in EXERCISES.items() if one.fault],
    "lab1": ["sif", "component", "insertion"],
    "lab2": ["aoa", "pointer", "bug-1", "bug-2", "bug-5"],
    "lab3": [],
}

_ENCODER = ["attention", "bug-4", "aoa", "visual-gate"]
AFTER = {  # the other tasks whose functions a task's own tests run
    "aoa": _ENCODER[:2],
    "visual-gate": _ENCODER[:3],
    "bug-2": _ENCODER,
    "bug-3": [*_ENCODER, "pointer"],
    "bug-4": ["attention"],
    "bug-5": ["sif", "component"],
}


def chosen(names: Sequence[str]) -> list[str]:
    """These tasks and groups, in the sheet's order. No names mean every function to write."""
    known = [*EXERCISES, *GROUPS]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"There is no exercise {unknown[0]}. Choose from {', '.join(known)}.")
    if not names:
        return [name for name, one in EXERCISES.items() if not one.fault]
    wanted = {task for name in names for task in GROUPS.get(name, [name])}
    return [name for name in EXERCISES if name in wanted]


def own_tests(name: str) -> list[str]:
    return [f"test_{test}" for test in EXERCISES[name].tests.split()]


def whole_test(name: str) -> str:
    """The test that the task's whole file works."""
    return f"test_{EXERCISES[name].file.removesuffix('.py')}_works_as_a_whole"


parsed = lru_cache(16)(ast.parse)  # a module is searched once for each of its tasks


def read(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


def find(source: str, function: str) -> ast.FunctionDef:
    """Raises KeyError if there is none. Of two with one name, it is the later, as in Python."""
    node: ast.AST = parsed(source)
    for part in function.split("."):
        node = {getattr(child, "name", ""): child for child in ast.iter_child_nodes(node)}[part]
    if not isinstance(node, ast.FunctionDef):
        raise KeyError(function)
    return node


def text_of(source: str, function: str) -> str:
    node = find(source, function)
    return "\n".join(source.split("\n")[node.lineno - 1 : node.end_lineno])


def replaced(source: str, function: str, text: str) -> str:
    node = find(source, function)
    lines = source.split("\n")
    return "\n".join([*lines[: node.lineno - 1], text, *lines[node.end_lineno :]])
