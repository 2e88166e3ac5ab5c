"""The captioned photos of a parsed web page, with each credit split off."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

Element = Any  # lxml's

_CAPTION = re.compile(r"caption|cutline|gallerytext", re.I)
_CREDIT = re.compile(r"credit|copyright|byline|attribution|photographer", re.I)
_UNSEEN = re.compile(r"^(script|style|button|svg)\b|visually-?hidden|sr-only|screen-?reader", re.I)
_FURNITURE = re.compile(
    r"^(nav|footer)\b|(?<!has.)(?<!with.)(?<!no.)(\b|_)(related|teaser|promo|author-(bio|box))(\b|_)",
    re.I,
)
_NO_PHOTO = re.compile(r"(\b|_)(logo|avatar|sprite)s?(\b|_)|placeholder\S*\.|\.svg", re.I)
_BOX = re.compile(r"float|align|left|right|img|image|photo|pic|width", re.I)
_BUTTON = re.compile(r"\s?\(?(Click (image )?to enlarge\.?|(hide|show|toggle) caption\b)\)?", re.I)
_LAZY = re.compile(r"data-[\w-]*(src|original|lazy|url|image|echo)")
_SHOWN = ".//img[not(ancestor::noscript)]"
_IN_LINE = set("a abbr b em font i mark small span strong sub sup time u wbr".split())
_AGENCY = r"(AP|AFP|PA|EPA|Reuters|REUTERS|Getty|Alamy|Shutterstock|Flickr|Wikimedia)"
_NAME = r"[A-Z][\w.’'-]*"
# A word in lower case, other than those that a credit has between its names.
_PROSE = re.compile(r"(?<![^ (])(?!(by|via|for|the|of|and|on|photos?|credits?|courtesy)\b)[a-z]")
_CREDIT_MAY_BEGIN = re.compile(r"""^|(?<=[.!?”")|] )|(?=[(\[©]|\b(Photo|Photograph|Credit):)""")
_CREDIT_OPENING = re.compile(
    rf"""[(\[]? (?:
      (?i: (file\s|staff\s)? (photo|photograph|image|picture|illustration)s?
           \s? ([:/©]|by\b|via\b|credit|courtesy)
         | (credits?|source|copyright) \s? [:.©\d] | courtesy\b | (written|posted)\sby\b | © )
    | {_AGENCY} (\sPhoto|\sImages)? \s? (/|\W*$)
    | {_NAME} (\s{_NAME}){{1,3}} \s? (/\s?[A-Z]|for\sThe\s|via\s)  # Bo Lind/Pier Post
    | {_NAME} \s?/\s? {_AGENCY}\b )""",
    re.X,
)


class Figure(NamedTuple):
    caption: str
    credit: str
    addresses: list[str]  # where its picture may be, the best first


def _label(element: Element) -> str:
    return f"{element.tag} {element.get('class', '')} {element.get('itemprop', '')}"


def _pieces(element: Element) -> list[Any]:
    """Its texts and its <img>s, in order."""
    if not isinstance(element.tag, str) or _UNSEEN.search(_label(element)):
        return []
    gap = "" if element.tag in _IN_LINE else " "
    pieces = [element] if element.tag in ("img", "amp-img") else [gap, element.text or ""]
    for child in element:
        pieces += [*_pieces(child), child.tail or ""]
    return [*pieces, gap]


def text_of(element: Element) -> str:
    return " ".join("".join(p for p in _pieces(element) if isinstance(p, str)).split())


def _images(element: Element) -> list[Element]:
    kinds = "self::img or self::amp-img or self::div[@data-src]"
    return list(element.xpath(f"descendant-or-self::*[{kinds}]"))


def _addresses(image: Element) -> list[str]:
    """Lazy loaders keep the real address in data-src. Of a srcset, a modest size will do."""
    if _NO_PHOTO.search(_label(image)):
        return []
    sized = []
    for element in (image, *image.xpath("ancestor::picture[1]//source")):
        for name in ("data-srcset", "data-lazy-srcset", "srcset"):
            pairs = re.findall(
                r"([^\s,]\S*?)(?:\s+([\d.]+)[wx]\s*(?:,|$)|,\s|\s*$)", element.get(name, "")[:5000]
            )
            sized += [(int("0" + size.partition(".")[0]), address) for address, size in pairs]
    sized.sort(key=lambda pair: (pair[0] < 600, abs(pair[0] - 600)))
    lazy = [address for name, address in image.items() if _LAZY.fullmatch(name)]
    best = [address for _, address in sized]
    found = dict.fromkeys(a.strip() for a in (*best[:1], *lazy, image.get("src", ""), *best))
    return [a for a in found if a and not _NO_PHOTO.search(a[-200:].rpartition("/")[2])]


def _figure(text: str, credits: list[str], images: list[Element]) -> Figure:
    text = re.sub(r"^((Image|Photo) )?[Cc]aption[:,] ?", "", " ".join(text.split()))
    text = _BUTTON.sub("", text)
    # A credit ends the text, and is only names. "FILE PHOTO: Ana walks" is therefore a caption.
    for place in _CREDIT_MAY_BEGIN.finditer(text, max(0, len(text) - 200)):
        ending = text[place.start() :]
        if _CREDIT_OPENING.match(ending) and not _PROSE.search(ending):
            credits = [ending, *credits]
            text = text[: place.start()]
            break
    addresses = [address for image in images for address in _addresses(image)]
    return Figure(text.strip(" |–—-/"), " ".join(dict.fromkeys(filter(None, credits))), addresses)


def _is_credit(element: Element) -> bool:
    """A class such as caption-and-credit may be either, so its text must tell."""
    both = _CAPTION.search(_label(element)) and _PROSE.search(text_of(element))
    return bool(_CREDIT.search(_label(element))) and not both


def _take_credits(box: Element) -> list[str]:
    credits: list[str] = []
    for element in box.xpath(".//*[not(self::figcaption)]")[::-1]:  # the innermost first
        wraps = _images(element) or any(_is_caption(e) and len(e.text_content()) for e in element)
        cites = element.tag == "cite" and not (element.tail or "").strip()  # else it is a title
        if (cites or _is_credit(element)) and not wraps:
            credits.insert(0, text_of(element))
            element.drop_tree()
    return credits


def _is_caption(element: Element) -> bool:
    named = isinstance(element.tag, str) and _CAPTION.search(_label(element))
    return bool(named) and not _images(element)


def _boxes(element: Element, count: int) -> Iterator[Element]:
    """What it stands in, innermost first, up to anything too large to be one photo's box."""
    boxes = islice(element.iterancestors(), count)
    return takewhile(lambda box: not list(islice(box.iter(), 200, 201)), boxes)


def _marked(caption: Element) -> Element | None:
    """The box of a caption's photo: <figure>, WordPress's, MediaWiki's, or the element before."""
    for box in _boxes(caption, 3):
        images = _images(box)
        if box.xpath(".//video | .//iframe[not(ancestor::noscript)]"):
            break
        if box.tag == "figure" and not box.xpath(".//figure//figcaption"):
            return box if images else None
        one = images and len(box.xpath(_SHOWN)) < 2
        if one and len(text_of(box)) < len(text_of(caption)) + 150:
            return box
        if images:
            break
    before = caption.getprevious()
    if before is None or not _images(before) or text_of(before) + (before.tail or "").strip():
        return None
    earlier = before.getprevious()  # if it is a caption, captions may stand above their photos
    return None if earlier is not None and _is_caption(earlier) else before


def _unmarked(image: Element) -> Element | None:
    """Older sites only put a few words after a picture, in a box or a type of their own."""
    for box in _boxes(image, 4):
        if box.tag in _IN_LINE or not (text := text_of(box)):
            continue
        first = next(p for p in _pieces(box) if not isinstance(p, str) or p.strip()) is image
        if not first or len(text) > 1000 or box.xpath(".//h1 | .//time"):
            return None
        texts = [t for t in box.xpath(".//text()") if t.strip()]
        owners = [t.getparent().getparent() if t.is_tail else t.getparent() for t in texts]
        if all(owner.xpath("ancestor-or-self::a") for owner in owners):
            return None  # a link to another story
        floats = box.tag == "div" and _BOX.search(" ".join(box.attrib.values()))
        framed = floats or box.tag == "td"
        in_frame = box.tag == "p" and text_of(box.getparent()) == text
        plain = [t for t, owner in zip(texts, owners, strict=True) if owner.tag not in _IN_LINE]
        styled = len("".join(plain).strip()) < len(text) / 5
        says_so = re.match(r"\(?(l\b|left|from l|pictured|above)", text, re.I)
        if styled or says_so or (framed and len(text) < 500):
            return box
        if not in_frame:
            return None
    return None


def _is_furniture(box: Element, page: set[Element]) -> bool:
    """`page` has the elements that hold the whole story, whose classes say nothing of a photo."""
    inside = {box, *box.iterancestors()} - page
    aside = box.xpath("ancestor::aside[not(ancestor::article)]")
    is_card = box.tag != "figure" and box.xpath(".//h2 | .//h3 | .//h4")  # of another page
    return bool(aside or is_card) or any(_FURNITURE.search(_label(element)) for element in inside)


def _take_marked(tree: Element, page: set[Element]) -> list[Figure]:
    figures = []
    for caption in [element for element in tree.iter() if _is_caption(element)]:
        is_credit = _is_credit(caption) and caption.tag != "figcaption" and not len(caption)
        if is_credit or tree not in caption.iterancestors() or not text_of(caption):
            continue
        if (box := _marked(caption)) is not None:
            images = _images(box)
            if not _is_furniture(box, page):
                credits = _take_credits(box) + _take_credits(caption)
                figures.append(_figure(text_of(caption), credits, images))
                figures += [_figure("", [], [image]) for image in box.xpath(_SHOWN)[1:]]
            for element in (caption, *images):
                if element.getparent() is not None:
                    element.drop_tree()
    return figures


def _take_unmarked(tree: Element, page: set[Element]) -> list[Figure]:
    groups: list[tuple[Element, list[str]]] = []  # each picture, and the words after it
    for image in tree.xpath("//img"):
        box = _unmarked(image) if tree in image.iterancestors() else None
        if box is None or box.tag in ("body", "html") or _is_furniture(box, page):
            continue
        pieces = _pieces(box)
        for piece in pieces[pieces.index(image) :]:
            if isinstance(piece, str):
                groups[-1][1].append(piece)
            else:
                groups.append((piece, []))
        box.drop_tree()
    return [_figure("".join(words), [], [image]) for image, words in groups]


def take_figures(tree: Element) -> list[Figure]:
    """They are taken out of the tree. A page that marks any caption is believed to mark all.
    A caption with no photo that is surely its own comes last, with one blank address."""
    page = set(tree.xpath("/html | //body | //h1/ancestor::*"))
    figures = _take_marked(tree, page)
    left = [text_of(e) for e in tree.iter() if _is_caption(e) and not _is_furniture(e, page)]
    if not figures and not tree.xpath("//figcaption | //*[@class='caption']"):
        figures = _take_unmarked(tree, page)
    paragraphs = {text_of(element) for element in tree.xpath("//p | //li")}
    for image in tree.xpath(f"//figure/{_SHOWN}"):  # its alt is its caption if the page shows that
        if not _is_furniture(image.getparent(), page):
            alt = " ".join(image.get("alt", "").split())
            figures.append(_figure(alt if alt in paragraphs else "", [], [image]))
    figures += [Figure(text, "", [""]) for text in dict.fromkeys(left) if 0 < len(text) < 1000]
    return figures
