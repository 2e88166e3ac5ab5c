"""An explanation as one self-contained web page."""

import base64
import io
import json
from html import escape

from support.explaining import SHARES, Explanation, Step
from support.figures import COLOURS, MARGIN
from support.images import open_image

_STYLE = """
body { font: 17px/1.55 system-ui, sans-serif; color: #1c1c1c; max-width: 68rem; margin: auto;
  padding: 0 1rem 2rem }
h1 { font-size: 1.35rem } h2 { font-size: 1rem; margin: 1rem 0 .4rem }
nav { position: sticky; top: 0; z-index: 1; background: white; padding: .4rem 0;
  border-bottom: 1px solid #ccc }
button { font: inherit; background: #f1f1f1; border: 0; border-radius: 4px; margin: 2px;
  padding: .2rem .45rem; vertical-align: top; cursor: pointer; overflow-wrap: anywhere }
button[aria-pressed=true] { outline: 2px solid #1c1c1c }
button small { display: block; color: #555 }
.bar { display: flex; height: 5px; min-width: 1rem }
.key { display: inline-block; width: .7em; height: .7em; margin: 0 .3em 0 .8em }
#note { min-height: 1.6em; margin: .4rem 0 0 } .hint { color: #555; font-size: .9rem }
main { display: flex; flex-wrap: wrap; gap: 0 2rem } section { flex: 3 1 20rem; min-width: 0 }
section:has(figure) { flex: 2 1 14rem } figure { position: relative; margin: 0; overflow: hidden }
img { display: block; width: 100% }
canvas { position: absolute; box-shadow: 0 0 0 100vmax rgba(0, 0, 0, .8) }
.text { overflow-wrap: anywhere } .text p { margin: 2px 0; padding: 2px 6px }
.text p::before { content: attr(data-weight); display: inline-block; width: 3em; color: #444 }
.origin { outline: 2px solid #0072b2 }
"""
_SCRIPT = """
const steps = JSON.parse(document.getElementById("steps").textContent);
const buttons = [...document.querySelectorAll("button")], veil = document.querySelector("canvas");
function show(t) {
  const step = steps[t];
  buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === t));
  document.getElementById("note").textContent = step.note;
  document.querySelectorAll(".text").forEach((text, n) => {
    const weights = step.texts[n], most = weights.reduce((a, b) => Math.max(a, b), 0);
    [...text.children].forEach((piece, i) => {
      piece.style.background = `rgba(255, 176, 0, ${most && 0.8 * weights[i] / most})`;
      piece.title = piece.dataset.weight = most ? weights[i].toFixed(2) : "";
      piece.classList.toggle("origin", i === step.sentence);
    });
  });
  if (!veil || !step.image.length) return;
  const side = veil.width = veil.height = Math.sqrt(step.image.length);
  const pen = veil.getContext("2d"), most = Math.max(...step.image);
  step.image.forEach((weight, i) => {
    pen.fillStyle = `rgba(0, 0, 0, ${0.8 * (1 - weight / most)})`;
    pen.fillRect(i % side, Math.floor(i / side), 1, 1);
  });
}
buttons.forEach((button, t) => {
  for (const kind of ["mouseenter", "focus", "click"]) button.addEventListener(kind, () => show(t));
  button.addEventListener("keydown", event =>
    buttons[t + {ArrowLeft: -1, ArrowRight: 1}[event.key]]?.focus());
});
if (steps.length) show(0);
"""


def _note(step: Step) -> str:
    parts = [f"“{step.word}”"]
    if step.shares:
        shares = zip(step.shares, SHARES, strict=False)
        parts.append(f"was {', '.join(f'{share:.0%} {how}' for share, how in shares)}.")
    if step.sentence is not None:
        parts.append(f"became “{step.name}”, from sentence {step.sentence + 1} (outlined).")
    elif step.name:
        parts.append(f"Tag-cleaning replaced it by “{step.name}”.")
    elif step.name is not None:
        parts.append("(No entity filled this tag, so it was dropped.)")
    return " ".join(parts)


def _button(step: Step) -> str:
    shown = escape(step.word if step.name is None else step.name or "(dropped)")
    tag = "" if step.name is None else f"<small>{escape(step.word)}</small>"
    parts = zip(step.shares, COLOURS, strict=False)
    bar = "".join(f'<i style="width:{share:.1%};background:{c}"></i>' for share, c in parts)
    return f'<button>{shown}<span class="bar">{bar}</span>{tag}</button>'


def _photo(path: str) -> str:
    photo, file = open_image(path), io.BytesIO()
    photo.thumbnail((900, 900))
    photo.save(file, "JPEG", quality=88)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    crop = f"left:{MARGIN:%};top:{MARGIN:%};width:{1 - 2 * MARGIN:%};height:{1 - 2 * MARGIN:%}"
    return (
        f'<section><h2>Attention over the photo</h2><figure><img alt="The photo" src="{source}">'
        f'<canvas style="{crop}"></canvas></figure><p class="hint">Brightest where attention is '
        "highest. The border is outside the crop that the ResNet sees.</p></section>"
    )


def render(explanation: Explanation) -> bytes:
    result, steps, texts, by_sentence, photo = explanation
    element = "p" if by_sentence else "span"
    titles = ["Attention over the article", "Attention over the entity set"]
    titles = ["β, the attention over sentences"] if by_sentence else titles
    columns = "".join(
        f'<h2>{title}</h2><div class="text">'
        + "".join(f"<{element}>{escape(piece)}</{element}>" for piece in pieces)
        + "</div>"
        for title, pieces in zip(titles, texts, strict=False)
    )
    sources = zip(SHARES[: len(steps[0].shares) if steps else 0], COLOURS, strict=False)
    key = "".join(f'<i class="key" style="background:{c}"></i>{how}' for how, c in sources)
    shown = [step._asdict() | {"note": _note(step)} for step in steps]
    figures = json.dumps(shown).replace("<", "\\u003c")  # no word can close the script element
    caption = escape(result.caption) or "(an empty caption)"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{caption}</title><style>{_STYLE}</style>
<h1>{caption}</h1><p>Template: <code>{escape(result.template)}</code></p>
<p class="hint">Point at a word, or reach it with Tab and the arrow keys.{key}</p>
<nav aria-label="The caption's words">{"".join(map(_button, steps))}
<p id="note" aria-live="polite"></p></nav>
<main>{_photo(photo) if photo else ""}<section>{columns}</section></main>
<script type="application/json" id="steps">{figures}</script><script>{_SCRIPT}</script></html>
""".encode()
