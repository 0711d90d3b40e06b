"""Tests of the removal of HTML, BBCode and Markdown from a review."""

import random
import time

from test_uxrec import parametrize
from uxrec_extras import features


@parametrize(
    "text, expected",
    [
        ('The <a href="https://x.example/1">lens</a> is sharp', "The lens is sharp"),
        ("The <A title='a > b' href=https://x.example>lens</A> is sharp", "The lens is sharp"),
        ("The [url=https://x.example/1]lens[/url] is sharp", "The lens is sharp"),
        ("The **[lens](https://x.example/1)** is sharp", "The lens is sharp"),
        ("See https://x.example/1<br>Sharp lens", "See […]|Sharp lens"),
        ("A<!-- note --> lens<style>p {color: red}</style>", "A lens"),
        ("[-] heavy\n[+] A sharp lens", "[…] heavy|[+] A sharp lens"),
        ("[-] heavy\nA [-]dull[/-] lens", "[…] heavy|A […] lens"),
        ("The cap[s] fit. A sharp lens", "The cap[…] fit.|A sharp lens"),
        ("[quote]Dull. A sharp lens", "[…]Dull.|A sharp lens"),
        ("<s>a<q>b</s>c</q>d", "[…]c[…]d"),
        ("> 5 stars for the lens\nBuy it", "> 5 stars for the lens|Buy it"),
        ("> sharp lens\n> light body", "> sharp lens|> light body"),
        ("It costs <a dollar. A sharp lens", "It costs <a dollar.|A sharp lens"),
        ("It is <a bit> dull [sic] [i think]", "It is […] dull [sic] [i think]"),
        ("The <title> is <b>apt</b>", "The […] is apt"),
        ("&#" + "9" * 5000, "&#" + "9" * 5000),
    ],
    ids=lambda text: text[:30],
)
def test_markup_is_removed_and_the_text_is_kept(text, expected):
    assert features.split_sentences(text) == expected.split("|")


@parametrize("seed", range(5))
def test_no_unclosed_markup_removes_the_rest_of_a_review(seed):
    rng = random.Random(seed)
    fragments = (
        """< > </ <a <s> </s> <!-- --> <! <? <![CDATA[ <script> <plaintext> [s] [-] [quote]
        [/quote] [ ] ( ) = " ' href= ** ~~ ` & &lt; / x""".split()
        + [" ", "\n"]
    )
    for _ in range(1000):
        text = "".join(rng.choices(fragments, k=rng.randrange(12))) + "\nThe lens is sharp"
        assert features.split_sentences(text)[-1] == "The lens is sharp", text


@parametrize(
    "fragment",
    ["<", "<a ", '<a b="', "<a b= ", "<!--", "<s>", "<s></q>", "[", "[[", "[s]", "[a](", "[b=", "#"]
    + ["**a ", "`a", "~~", "http://", ".", "a.", "&", "=", " "],
)
def test_time_is_linear_in_the_length_of_repetitive_text(fragment):
    text = "<a " + fragment * (100_000 // len(fragment))
    start_time = time.process_time()
    features.split_sentences(text)
    assert time.process_time() - start_time < 2  # linear takes about 0.1 s, quadratic over 10 s
