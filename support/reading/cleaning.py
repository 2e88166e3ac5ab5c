"""Cleaning: text as it comes from web pages, made plain."""

import html
import re
import unicodedata
from html.entities import html5

from support.base.text_files import fix_encoding

_HTML_BLOCK = (
    "address|article|aside|blockquote|body|br|caption|center|d[dlt]|div|figcaption|figure|footer|"
    "form|h[1-6r]|head|header|html|li|main|nav|ol|p|pre|section|table|t[dhr]|tbody|tfoot|thead|"
    "title|ul"
)
_HTML_INLINE = (
    "a|abbr|audio|b|bd[io]|big|button|cite|code|del|dfn|em|embed|font|i|iframe|img|input|ins|kbd|"
    "label|link|mark|meta|noscript|o:p|object|picture|q|s|samp|small|source|span|strike|strong|"
    "su[bp]|svg|time|tt|u|var|video|wbr"
)

_TAG = re.compile(r'<(/?)(!doctype|[a-z][\w:-]*)((?:[\s/](?:[^<>"]|"[^"<]*")*)?)>', re.I)
_HIDDEN = re.compile(r"<(!--)|<(script|style|figcaption)(?:\s[^<>]*)?>", re.I)
_INVISIBLE = re.compile(
    "\x1b\\[[\\d;]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ud800-\udfff]"
)
_NOTE = re.compile(r" ?\[(?:sic|\d{1,3}|[ .…]*)\]", re.I)
_PART_OF_A_WORD = re.compile(r"(?<=\w)\[([a-z]{1,3})\]|\[([A-Za-z])\](?=\w)")  # run[s], [W]e
# Text that is wrapped has no line this long, so such a line is a paragraph.
_LONG_LINE = re.compile(r"""^[^a-z\s].{100,}[.!?]["”’)]? *$""", re.M)
_RUN_TOGETHER = r"""(?<=\w\w[.!?])(["”’)]?)(?=["“‘]?(?:[A-Z][a-z’']|[AI]\s[a-z]))"""
_ADDRESS = r"(?i:(?<!\S)\S*?(?:@\w|://|www\.|\w\.(?:com|org|net|gov|edu|co|io|ai|js|tv)\b)\S*)"


def _without_hidden(text: str) -> str:
    """Drop comments, scripts, styles and figure captions. A figure's caption may be the very one
    that the model must write. An element that never ends is not markup, and stays."""
    kept = []
    place = 0
    endless = set()
    for opening in _HIDDEN.finditer(text):
        name = (opening[2] or "").lower().replace("figcaption", "fig(caption|ure)")
        end = rf"</{name}\s*>" if name else "-->"
        if opening.start() < place or end in endless:
            continue
        if closing := re.compile(end, re.I).search(text, opening.end()):
            kept.append(text[place : opening.start()])
            place = closing.end()
        else:
            endless.add(end)
    return " ".join([*kept, text[place:]])


def _without_tag(match: re.Match[str]) -> str:
    """Something in angle brackets is a tag if it closes an element, has a quoted attribute, or is
    one of HTML's own with only name=value in it. So "<unk>" and "a<b and c=d or e>f" are text."""
    closes, name, attributes = match.groups()
    block = re.fullmatch(_HTML_BLOCK, name, re.I)
    known = block or re.fullmatch(_HTML_INLINE, name, re.I)
    plain = all("=" in word for word in attributes.rstrip("/").split())
    quotes = re.search(r"""\w\s?=\s?["']""", attributes)
    if (known and plain) or quotes or (closes and not attributes) or name[0] == "!":
        return "\n\n" if block else "" if known and name.lower() != "img" else " "
    return match[0]


def _decoded(match: re.Match[str]) -> str:
    is_entity = match[1][0] == "#" or match[1] in html5  # or "&notes;" would become "¬es;"
    return html.unescape(match[0]) if is_entity else match[0]


def _without_brackets(paragraph: str) -> str:
    """[sic], [3] and [...] go. Any other brackets go too, but the words in them stay."""
    paragraph = _NOTE.sub("[]", " ".join(paragraph.split()))
    paragraph = _PART_OF_A_WORD.sub(r"\1\2", paragraph)
    paragraph = re.sub(r"(?<=[\w.,;:!?)”])[\[\]]+(?=\w)", " ", paragraph)  # between two words
    return " ".join(re.sub(r"[\[\]]", "", paragraph).split())


def _separate_sentences(paragraph: str) -> str:
    """'said Sunday.Investigators' gets its space back, on the right side of any quotation mark.
    'Amazon.Com' is left alone."""
    quotes = [mark.start() for mark in re.finditer('"', paragraph)]
    opening = set(quotes[::2])

    def with_space(match: re.Match[str]) -> str:
        if match[1] is None:  # an address
            return match[0]
        return ' "' if match.start() in opening and match[1] else f"{match[1]} "

    return re.sub(f"{_ADDRESS}|{_RUN_TOGETHER}", with_space, paragraph)


def clean(text: str) -> str:
    """Drop HTML and square brackets, and lose no word. A blank line separates paragraphs.

    >>> clean("<b>Jos&eacute;</b> won [sic] on Sunday.[F]ans cheered")
    'José won on Sunday. Fans cheered'
    """
    text = _TAG.sub(_without_tag, _without_hidden(fix_encoding(text)))
    text = re.sub(r"&(#?\w{1,32};)", _decoded, text)
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    text = _LONG_LINE.sub(r"\n\g<0>\n", re.sub(r"\r\n?", "\n", text))
    paragraphs = map(_without_brackets, re.split(r"\n[^\S\n]*\n", text))
    text = "\n\n".join(_separate_sentences(paragraph) for paragraph in paragraphs if paragraph)
    # spaCy takes quadratic time over a long run of punctuation, so cut it at 20 marks.
    return re.sub(r"((?:[^\w\s]|_){20})(?:[^\w\s]|_)+", r"\1", text)


def clean_caption(text: str) -> str:
    """On one line. Here the text inside a <figcaption> is what we want."""
    return " ".join(clean(re.sub(r"(?i)<(/?)figcaption\b", r"<\1p", text)).split())
