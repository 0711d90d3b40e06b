"""Split English reviews into sentences, and extract their features.

The paper's data was labelled by the Sentires toolkit. The heuristics here replace it.
"""

import html
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any

from uxrec_extras import lexicon

DETERMINERS = set("the a an this these its my our their his her your no some any".split())
DEGREES = set("very extremely quite fairly incredibly reasonably".split())
OPINIONS = set(
    """good great best better excellent nice fine perfect amazing awesome wonderful fantastic
    superb beautiful lovely decent solid clean friendly comfortable helpful easy cheap small big
    large little old new bad worse worst poor terrible awful horrible dirty dull weak""".split()
)
FUNCTION_WORDS = DETERMINERS | set(
    """i you he she it we they me him us them that those which who what there here and or but so
    if as than because when where while though although how of in on at to for from with by about
    into over under after before through without between up out off down around like is are was
    were be been being am has have had do does did will would can could should may might must
    not just also still even only really too all both each ever never always yet again now then
    more most less least much many few other same own one ones two three first last next lot bit
    second thing things kind sort part time times day days year years way itself well enough away
    back near along across inside outside within during since until seem seems feels looks works
    make makes made get gets got gives comes came goes went""".split()
)
NON_ENGLISH_HOMOGRAPHS = set(  # also words of other European languages
    """a an no me he her so in on am as do i to was will also has had is of we at for by my be
    over under her us part sort bit may still just out off fine excellent terrible horrible
    perfect bad large most one ones those went down all second solid superb big""".split()
)
ENGLISH = (
    FUNCTION_WORDS | OPINIONS | DEGREES | lexicon.PRAISE | lexicon.FAULTS
) - NON_ENGLISH_HOMOGRAPHS
MIN_ENGLISH_FRACTION = 0.05  # of an English corpus's words are in ENGLISH; prose has about 0.3
MAX_ABBREVIATION_LENGTH = 4  # of a capitalised word, such as "Sgt" or "Vol"
SAMPLE_SIZE = 50_000  # the maximum number of texts for word statistics

WORD = re.compile(r"\w+(?:['’-]\w+)*|[^\w\s]")
CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x1f\x7f]")
INVALID_CHARACTER = re.compile(r"[\x80-\x9f\ud800-\udfff]")  # C1 controls and lone surrogates
UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{4}"
)
# UTF-8 that was read as Windows-1252, Latin-1 or GBK and then saved, as in "didnâ€™t" and "cafÃ©".
DECODED_TWICE = re.compile("â[€\x80]|[ÂÃ][\x80-\xbf]|ðŸ|ï¿½|鈥")
OMISSION = "[…]"  # replaces removed words; a sentence that contains it is never quoted
INLINE_TAGS = set("a b i u em strong span font img url spoiler color size code small big".split())
BLOCK_TAGS = set("br p div hr li ul ol list table tr td th center h1 h2 h3 h4 h5 h6".split())
REPLACEMENT_BY_TAG = {  # for elements whose content is not the reviewer's statement
    **dict.fromkeys(("q", "quote", "blockquote", "script", "style"), "\n"),
    **dict.fromkeys(("s", "strike", "del"), OMISSION),
}
BBCODE_ALIASES = {"*": "li", "-": "s"}
# In these patterns each repetition stops at the next opening delimiter, which keeps them linear.
BBCODE_TAG = re.compile(r"\[(/?)([a-z]+\d?|[*-])(?:(?: \w+)?=[^\[\]]*)?\](?!\(http)", re.I)
# HTMLParser discards everything after a tag, an attribute value or a comment that is not closed.
LITERAL_LESS_THAN = re.compile(
    r"""<(?! /?[a-z] (?: [^<>=] | =\s*+(?: "[^<"]*" | '[^<']*' | (?!["']) ) )*+ >
           | !--[^<>]*--> )""",
    re.I | re.X,
)
QUOTED_LINE = re.compile(r"^>(?! ?[=$\d]).*", re.M)  # but not "> 5 stars"
MARKDOWN = re.compile(
    r"""!?\[(?P<label>[^\[\]…]*)\]\([^()\s]*\)
    | (?<![\w*])(?P<delimiter>\*\*|__|`)(?P<emphasis>[\w\[][^*_`\n]*)(?P=delimiter)(?![\w*])
    | ^\#+\s | \[\[VIDEOID[^\[\]]*\]\]      # a heading, and Amazon's video placeholder
    """,
    re.M | re.X,
)
OMITTED_SPAN = re.compile(
    r"""~~[^~]{1,2000}~~                            # strikethrough
    | \[\[[^\[\]]*\]\] | https?://\S*[^\s.,!?)]   # [[ASIN:...]], and URLs
    | \*\*+ | __+ | ~~+ | `+                      # markup or words, as in "*** out of ****"
    """,
    re.I | re.X,
)
TERMINATOR = re.compile(
    r"""(?P<abbreviation>
        \b(?i:mr|mrs|ms|dr|st|mt|prof|vs|approx|e\.g|i\.e)\.     # never ends a sentence
        | \b(?:[A-Za-z]\.){2,9}(?!\s+[A-Z]|\s*$)                 # a.m., if no capital follows
        | \b(?:[A-Za-z]\.){1,9}[A-Za-z]\b
        | \b(?i:etc|min|hr|hrs|oz|lb|lbs|ft|sq|ave|jr|inc)\.(?=,|\s[a-z(])
    ) | [.!?]+(?!\d)""",
    re.X,
)
CHECKBOX = re.compile(r"[☐☑☒□■⬜✅❌🔲]|\[[ xX]?\]|\([ xX]\)")


class TextExtractor(HTMLParser):
    """Collects the text of an HTML fragment in `chunks`.

    An element of REPLACEMENT_BY_TAG is replaced when its end tag is read, so an unclosed one
    removes no text. A tag that may be words, such as <not> or <a bit>, becomes OMISSION.
    """

    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[str] = []
        self.open_elements: list[tuple[str, int]] = []  # the tag, and its index in `chunks`
        self.open_counts: Counter[str] = Counter()

    def set_cdata_mode(self, *args: Any, **kwargs: Any) -> None:
        """Keep parsing tags after <title> or <style>, which a review may never close."""

    def handle_data(self, data: str) -> None:
        self.chunks.append(data)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in REPLACEMENT_BY_TAG:
            self.open_elements.append((tag, len(self.chunks)))
            self.open_counts[tag] += 1
        may_be_words = attrs and all(value is None for _, value in attrs)
        self.chunks.append(OMISSION if may_be_words else get_tag_text(tag))

    def handle_endtag(self, tag: str) -> None:
        if not self.open_counts[tag]:
            self.chunks.append(get_tag_text(tag))
            return
        open_tag = None
        while open_tag != tag:
            open_tag, start_index = self.open_elements.pop()
            self.open_counts[open_tag] -= 1
        self.chunks[start_index:] = [REPLACEMENT_BY_TAG[tag]]


def get_tag_text(tag: str) -> str:
    return "" if tag in INLINE_TAGS else "\n" if tag in BLOCK_TAGS else OMISSION


def convert_bbcode_tag(match: re.Match[str]) -> str:
    """Return the HTML tag for a BBCODE_TAG match, or its text if it is a word such as [sic]."""
    tag = BBCODE_ALIASES.get(match[2], match[2].lower())
    is_known = tag in INLINE_TAGS or tag in BLOCK_TAGS or tag in REPLACEMENT_BY_TAG
    return f"<{match[1]}{tag}>" if is_known and tag != "a" else match[0]


def strip_markdown(text: str) -> str:
    return MARKDOWN.sub(lambda span: strip_markdown(span["label"] or span["emphasis"] or ""), text)


def strip_markup(text: str) -> str:
    """Remove HTML, BBCode, Markdown, and quotations of other authors from `text`."""
    with suppress(ValueError):  # int() rejects a character reference of over 4,300 digits
        text = html.unescape(html.unescape(text))  # some exports escape twice: "&amp;lt;br"
    text = unicodedata.normalize("NFC", text).replace("&", "&amp;")  # the parser unescapes it
    extractor = TextExtractor()
    extractor.feed(LITERAL_LESS_THAN.sub("&lt;", BBCODE_TAG.sub(convert_bbcode_tag, text)))
    extractor.close()
    text = "".join(extractor.chunks)
    text = QUOTED_LINE.sub("", text).strip() or text  # if every line has a ">", it is a bullet
    text = OMITTED_SPAN.sub(OMISSION, strip_markdown(text))
    return INVALID_CHARACTER.sub(f" {OMISSION} ", text)


def normalize_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters by one space."""
    return " ".join(CONTROL.sub(" ", text).split())


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`, without markup or control characters."""
    sentences = []
    for line in re.split(r"[\r\n]+", strip_markup(text)):
        line = normalize_whitespace(line)
        # Do not split a line with a checkbox: its text must not be quoted without the checkbox.
        terminators = [] if CHECKBOX.search(line) else TERMINATOR.finditer(line)
        ends = [terminator.end() for terminator in terminators if is_sentence_end(terminator)]
        spans = itertools.pairwise([0, *ends, len(line)])
        sentences += [line[start:end].strip() for start, end in spans]
    return [sentence for sentence in sentences if sentence]


def is_sentence_end(terminator: re.Match[str]) -> bool:
    """Return whether `terminator` unambiguously ends a sentence.

    Those in "good... not", "Capt. Smith", "3 yrs. ago" and "jane.roe@example.com" do not.
    Two sentences that stay joined are never quoted.
    """
    before = terminator.string[max(terminator.start() - 30, 0) : terminator.start()].rpartition(
        " "
    )[2]
    following = terminator.string[terminator.end() : terminator.end() + 30]
    if terminator["abbreviation"] or ".." in terminator[0]:
        return False
    if terminator[0] == "." and following:
        may_be_abbreviation = before.istitle() and len(before) <= MAX_ABBREVIATION_LENGTH
        continues = re.match(r" [a-z\d]", following) and terminator.string[0].isupper()
        if may_be_abbreviation or continues:
            return False
    after = following.partition(" ")[0]
    return not after or (after.istitle() and after[0].isalpha() and "@" not in before + after)


def split_clauses(text: str) -> list[str]:
    """Split `text`, one sentence per line, at every terminator, as in the paper's data."""
    text = TERMINATOR.sub(
        lambda terminator: terminator["abbreviation"] or "\n", text.replace(OMISSION, "")
    )
    clauses = (" ".join(line.split()).strip(" ,;:") for line in text.split("\n"))
    return [clause for clause in clauses if clause]


def split_words(sentence: str) -> list[str]:
    """Return the lowercase words and punctuation of `sentence`."""
    return WORD.findall(sentence.lower())


def pad_words(text: str) -> str:
    """Delimit each word by spaces, so that `in` finds "bar" in "the bar" but not in "barely"."""
    return f" {' '.join(split_words(text))} "


def find_named_features(text: str, features: Container[str]) -> list[str]:
    """Return the distinct lowercase words of `text` that are in `features`, in order."""
    words = re.findall(r"\w+(?:-\w+)*", text.lower())
    return [word for word in dict.fromkeys(words) if word in features]


def sample_texts(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: len(texts) // SAMPLE_SIZE + 1]


def is_english(texts: Sequence[str]) -> bool:
    counts = Counter(word for text in sample_texts(texts) for word in split_words(text))
    return sum(counts[word] for word in ENGLISH) >= MIN_ENGLISH_FRACTION * counts.total()


def find_words(texts: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return the feature words and the opinion words of `texts`, which have one sentence per line.

    An opinion word often follows "very". A feature often ends a noun phrase: it is at most
    three words after "the" or "great", and precedes punctuation or a word like "is" or "of".
    """
    word_counts: Counter[str] = Counter()
    degree_counts: Counter[str] = Counter()
    head_counts: Counter[str] = Counter()
    phrase_starts = DETERMINERS | OPINIONS
    for sentence in (split_words(line) for text in texts for line in text.split("\n")):
        word_counts.update(sentence)
        phrase: list[str] | None = None  # the words since one of `phrase_starts`
        for previous, word in zip(["", *sentence], [*sentence, "."], strict=True):
            is_content_word = word[0].isalpha() and word not in FUNCTION_WORDS
            if is_content_word and previous in DEGREES:
                degree_counts[word] += 1
            if phrase and not is_content_word and len(phrase) <= 3:
                head_counts[phrase[-1]] += 1
            if word in phrase_starts:
                phrase = []
            else:
                phrase = [*phrase, word] if is_content_word and phrase is not None else None
    opinions = OPINIONS | {
        word for word, count in degree_counts.items() if count >= 0.05 * word_counts[word]
    }
    features = {
        word for word, count in head_counts.items() if count >= max(2, 0.2 * word_counts[word])
    }
    return {word for word in features - opinions if word.isalpha() and len(word) > 1}, opinions


def pick_sentence(
    text: str, features: set[str], opinions: set[str], given_feature: str = ""
) -> tuple[str, str, str] | None:
    """Return (feature, opinion, sentence) for `text`, which has one sentence per line.

    The best sentence has an opinion word, fits the model's 20 tokens, and has that word close
    to its feature. Ties go to the first. `given_feature` is used without validation.
    """
    sentences = text.lower().split("\n")
    if given_feature:
        matching = [
            sentence for sentence in sentences if pad_words(given_feature) in pad_words(sentence)
        ] or sentences
        return given_feature, "", matching[0]
    best, best_cost = None, (True, True, math.inf)
    for sentence in sentences:
        words = split_words(sentence)
        for index in [index for index, word in enumerate(words) if word in features]:
            window = range(max(index - 4, 0), min(index + 5, len(words)))
            distance, opinion = min(
                (
                    (abs(other_index - index), words[other_index])
                    for other_index in window
                    if words[other_index] in opinions
                ),
                default=(5, ""),
            )
            cost = not opinion, not 4 <= len(words) <= 18, max(distance, 3)
            if cost < best_cost:
                best, best_cost = (words[index], opinion, sentence), cost
        if best_cost == (False, False, 3):
            break
    return best
