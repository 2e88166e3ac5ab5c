"""Text as it comes from web pages, made plain."""

import html
import re
import unicodedata

HTML_BLOCK = (
    "address|article|aside|blockquote|body|br|caption|center|d[dlt]|div|figcaption|figure|footer|"
    "form|h[1-6r]|head|header|html|li|main|nav|ol|p|pre|section|table|t[dhr]|tbody|tfoot|thead|"
    "title|ul"
)
HTML_INLINE = (
    "a|abbr|audio|b|bd[io]|big|button|cite|code|del|dfn|em|embed|font|i|iframe|img|input|ins|kbd|"
    "label|link|mark|meta|noscript|o:p|object|picture|q|s|samp|small|source|span|strike|strong|"
    "su[bp]|svg|time|tt|u|var|video|wbr"
)

# Only HTML's own names count as tags, so "3 < 5" and "<unk>" are left alone.
_ATTRIBUTES = r"(?:\s[^<>=]{0,200}=[^<>]{0,2000}|\s*/?)>"
_BLOCK_TAG = re.compile(rf"</?(?:{HTML_BLOCK}){_ATTRIBUTES}", re.I)
_INLINE_TAG = re.compile(rf"</?(?:{HTML_INLINE}){_ATTRIBUTES}|<!doctype[^<>]*>", re.I)
_HIDDEN = re.compile(r"<!--.*?(?:-->|$)|<(script|style)\b[^<>]*>.*?(?:</\1\s*>|$)", re.I | re.S)
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u2060\ufeff\ud800-\udfff]")
_NOTE = re.compile(r"\[[^\[\]]{0,500}\]")
_RUN_TOGETHER = re.compile(r"""(?<=\w\w[.!?])(["”’)]?)(?=["“‘]?(?:[A-Z][a-z’']|[AI]\s[a-z]))""")


def _separate_sentences(paragraph: str) -> str:
    """'said Sunday.Investigators' gets its space back, on the right side of any quotation mark."""

    def with_space(match: re.Match[str]) -> str:
        opens = match[1] == '"' and paragraph.count('"', 0, match.start()) % 2 == 0
        return ' "' if opens else f"{match[1]} "

    return _RUN_TOGETHER.sub(with_space, paragraph)


def clean(text: str) -> str:
    """Drop HTML and [bracketed] notes. Paragraphs come back separated by a blank line.

    >>> clean("<b>Jos&eacute;</b> [left] won on Sunday.Fans cheered")
    'José won on Sunday. Fans cheered'
    """
    text = _HIDDEN.sub(" ", text)
    text = _BLOCK_TAG.sub("\n\n", text)
    text = _INLINE_TAG.sub("", text)
    text = re.sub(r"&#?\w{1,32};", lambda match: html.unescape(match[0]), text)
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    paragraphs = []
    for paragraph in re.split(r"\n[^\S\n]*\n", re.sub(r"\r\n?", "\n", text)):
        paragraph = " ".join(_NOTE.sub("\0", _NOTE.sub("\0", paragraph)).split())  # \0 marks a note
        paragraph = re.sub(r" \0+(?=[.,;:!?])|\0", "", paragraph)
        paragraphs.append(_separate_sentences(" ".join(paragraph.split())))
    return "\n\n".join(filter(None, paragraphs))
