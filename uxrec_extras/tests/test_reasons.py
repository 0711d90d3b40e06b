"""The default recipe: vector initialisation, the sentence filter, and the selection of reasons."""

import csv
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from pytest import approx, fixture, raises

import data
import gpt2
import train
import uxrec
from test_uxrec import make_small_model, parametrize
from uxrec_extras import features, lexicon
from uxrec_extras.reasons import candidates, choice, likelihood, quotable
from uxrec_extras.recommend import factors
from uxrec_extras.tests.helpers import make_run

FEATURE_SETS = quotable.FeatureSets(
    set("pool staff bed game view room".split()), {"pool", "bed", "view"}
)
CATALOG = uxrec.Catalog([], [], [], [], [], lowest=1, highest=5, liked=3.5)


def extract_sentences(text, rating=5):
    review = "\n".join(features.split_sentences(text))
    actual = candidates.parse_candidates(
        candidates.extract_candidates([(review, rating)], FEATURE_SETS, CATALOG, True)
    )
    return [candidate.sentence for candidate in actual]


@parametrize(
    "text",
    [
        "The pool was clean? Give me a break.",
        "was the pool clean",
        "It is far from a great game.",
        "It is far from\na great game.",
        "The pool was clean... for about an hour.",
        "I didn t think the pool was clean",
        "I don´t think the bed was comfortable.",
        "I couldnt call it a great view.",
        "The pool was clean but the bed was hard.",
        "The pool was clean, the staff rude.",
        'The ad said "Come. The pool is lovely. Stay."',
        "[quote=someone;123]The pool was excellent.[/quote] Rubbish.",
        "The pool was [strike]excellent[/strike].",
        "The lovely pool was ~~open~~.",
        "☐ Nice one. Great view of it.",
        "[ ] Great view of it",
        "The pool was clean, the staffâ€™s too.",
        "The pool was clean \ufffd and warm.",
        "The pool was clean, see [[ASIN:B00 this]].",
        "The staff was friendly, call 555-0100.",
        "The pool was clean, write to jane.roe@example.com for photos.",
        "The pool was clean, see example.com now.",
        "The pool was clean, see https://example.com/a now.",
        "The bed was fucking great.",
        "And the pool was clean.",
        "I do not agree with Capt. Smith that the staff were great.",
        "The view was great excl. the wall, which was awful.",
        "The pool was <not> clean.",
        "The staff were friendly a**holes.",
        "A great game, I give it *** out of ****",
        "___ The view is great",
        "[quote=a][quote=b]Hi.[/quote] The pool was clean.[/quote] No it was green.",
        '<del datetime="2020">The pool was clean.</del>',
        "~~Hello there.\nThe pool was clean.\nBye.~~",
        "The ad reads: ‘Come to us. The pool is clean. Book now.’ All lies.",
        "The hotel’s pool was great.".encode().decode("latin-1"),
        "The hotel’s pool was great.".encode().decode("gbk"),
        "Her room was clean.",
        "Third, the pool was clean.",
        "The pool is rarely clean.",
        "I doubt the pool was clean.",
        "Very nice stay the pool was clean",
        "They have a pool.",
        "It was really great.",
    ],
)
def test_ambiguous_corrupt_private_and_quoted_text_is_rejected(text):
    assert extract_sentences(text) == []


def test_a_sentence_is_unedited_and_its_polarity_matches_its_reviews_rating():
    text = "The Sky Pool is lovely! The staff was rude. Great 4.5 star view."
    assert extract_sentences(text) == ["The Sky Pool is lovely!", "Great 4.5 star view."]
    assert (
        extract_sentences(text, rating=1) == ["The staff was rude."]
        and len(extract_sentences(text, rating=3)) == 3
    )
    assert extract_sentences("[quote]No.[/quote]The **pool** is <em>clean</em>.") == [
        "The pool is clean."
    ]
    assert len(extract_sentences("the pool was clean. the view was great.")) == 2
    assert not lexicon.PRAISE & lexicon.FAULTS


@parametrize("seed", range(5))
def test_any_reason_is_one_whole_sentence_of_its_review(seed):
    rng, actual = random.Random(seed), 0
    pool = "the the pool pool staff was very great great rude not from , and Mr. L. <b> 4.5".split()
    for _ in range(500):
        sentences = [
            " ".join(["The", *rng.choices(pool, k=rng.randrange(6)), rng.choice(["view", "clean"])])
            + rng.choice([".", ".", "!", "?", "!!"])
            for _ in range(3)
        ]
        output = extract_sentences(" ".join(sentences))
        assert set(output) <= {" ".join(s.replace("<b>", "").split()) for s in sentences}
        actual += len(output)
    assert actual > 100


def test_an_item_keeps_a_bounded_number_of_sentences_and_every_subject():
    reviews = [(f"The pool was great on day {n}.", 5) for n in range(3000)] + [("A lovely bed.", 5)]
    kept = candidates.parse_candidates(
        candidates.extract_candidates(reviews, FEATURE_SETS, CATALOG, True)
    )
    assert len(kept) == candidates.MAX_CANDIDATES and "bed" in [
        c.feature for c in choice.make_pool(kept, 1)
    ]
    assert (
        quotable.find_opinion_target("we loved the view in our hotel room", 1, FEATURE_SETS)
        == "view"
    )


def test_a_rare_feature_is_only_a_fallback():
    def get_pool_features(*names):
        reviews = [(f"The {name} was great.", 5) for name in names]
        actual = candidates.parse_candidates(
            candidates.extract_candidates(reviews, FEATURE_SETS, CATALOG, True)
        )
        return {candidate.feature for candidate in choice.make_pool(actual, 1)}

    assert "game" in get_pool_features("game", "pool", "bed") - get_pool_features(
        "game", "pool", "bed", "view"
    )
    assert quotable.find_opinion_target("The view makes a great game.", 1, FEATURE_SETS) == "view"


@fixture(scope="module")
def reasons_model(tiny_gpt2, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reasons")
    texts = ["The pool was clean.", "The pool is lovely!", "The bed was comfortable. We drove far."]
    texts += ["I loved the view.", "A wonderful view.", "The staff was rude.", "They have a gym."]
    rows = [(u, "a", 1 if u % 7 == 5 else 5, texts[u % 7]) for u in range(28)]
    rows += [(u, item, 5, f"We saw the {item}") for u in range(28) for item in ("gym", "bar")]
    with (directory / "r.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("user", "item", "rating", "text"), *rows])
    make_run(tiny_gpt2, directory, data=str(directory / "r.csv"), precision="fp32").fit_and_score()
    return uxrec.load(directory, "cpu", "fp32")


def test_reasons_are_quotations_on_different_subjects(reasons_model):
    answer = reasons_model.explain("0", "a", reasons=9)
    assert sorted(r.feature for r in answer.reasons) == ["bed", "pool", "view"]
    assert (
        answer.text == " ".join(f'"{r.quote}"' for r in answer.reasons) and "I " not in answer.text
    )
    assert all(r.text == r.quote and r.quoted for r in answer.reasons) and not answer.generated
    assert (
        reasons_model.explain("0", "gym").text == "The item's reviews give no usable reason for it."
    )


def test_about_and_start_filter_by_subject(reasons_model):
    pool = {reason.text for reason in reasons_model.explain("0", "a", about="Pools").reasons}
    assert pool == {"The pool was clean.", "The pool is lovely!"}
    assert reasons_model.explain("0", "a", about="staff").text == '"The staff was rude."'
    assert (
        reasons_model.explain("0", "a", start="the bed").text
        == 'the bed... "The bed was comfortable."'
    )
    no_match = reasons_model.explain("0", "a", start="the bar")
    assert no_match.text == "the bar... The item's reviews give no usable reason about bar."
    assert no_match.mentions == {"bar": 0} and not no_match.reasons


def test_a_subject_matches_its_plural_and_no_other_word():
    for singular, plural in [
        w.split() for w in ("room rooms", "battery batteries", "movie movies")
    ]:
        assert choice.contains_phrase(f"the {plural}", singular) and choice.contains_phrase(
            f"the {singular}'s end", plural
        )
    assert choice.contains_phrase("two glasses", "glass") and choice.contains_phrase(
        "the beaches", "beach"
    )
    for subject, other in [w.split() for w in ("story store", "bass base", "suite suit")]:
        assert not choice.contains_phrase(f"the {other}", subject)


def test_a_rating_just_below_liked_gets_both_polarities(reasons_model):
    def select_polarities(rating):
        return [
            c.polarity
            for c in reasons_model.selector.select_reasons([choice.Pair(0, 0, rating)], 2)[0]
        ]

    assert [select_polarities(r) for r in (5, 3.4, 3.1, 2)] == [[1, 1], [1, -1], [-1, 1], [-1]]


def test_the_score_is_the_likelihood_ratio_plus_fluency(reasons_model):
    model, selector = reasons_model.model, reasons_model.selector

    def compute_log_p(user, item, sentence):
        tokens = np.array([reasons_model.tokenizer.encode_ordinary(sentence.lower().rstrip(".!"))])
        batch = uxrec.make_batch(np.array([user]), np.array([item]), np.zeros(1), tokens, model.eos)
        nll = uxrec.plain_nll(model.lm, model.prompt(*batch[:2]), batch, model.eos)
        return -nll.sum().item(), batch.lengths.item()

    def compute_score(candidate):
        log_p, length = compute_log_p(3, 0, candidate.sentence)
        baseline, _ = compute_log_p(
            selector.average_user, selector.average_item, candidate.sentence
        )
        return log_p - baseline + 2 * log_p / length

    pool = choice.make_pool(selector.candidates.get_candidates(0), 1)
    assert selector.compute_scores([(3, 0, c) for c in pool]) == approx(
        list(map(compute_score, pool)), abs=1e-3
    )
    assert (
        reasons_model.explain("3", "a", reasons=1).reasons[0].text
        == max(pool, key=compute_score).sentence
    )


@parametrize("seed", range(6))
def test_prefix_sharing_gives_the_plain_log_probabilities_from_fewer_tokens(seed):
    rng, model = np.random.default_rng(seed), make_small_model(seed)
    vocabulary = [1, 2, 7, 30, 49] if seed % 2 else []
    model.prepare_for_inference("fp32", vocabulary)
    users, items = rng.integers(2, size=(2, count := rng.integers(100, 200)))
    tokens = rng.choice([1, 2, 7], (count, 6))
    tokens[np.arange(6) >= rng.integers(7, size=(count, 1))] = (
        model.eos
    )  # some are empty, or duplicates
    batch = uxrec.make_batch(users, items, np.zeros(count), tokens, model.eos)
    batch = batch._replace(vocabulary=torch.tensor(vocabulary) if vocabulary else None)
    plain = -uxrec.plain_nll(model.lm, model.prompt(*batch[:2]), batch, model.eos).sum(1)
    token_counts = []
    model.lm.ln_f.register_forward_hook(lambda module, x, states: token_counts.append(len(states)))
    assert likelihood.compute_log_probabilities(model, users, items, tokens) == approx(
        plain, abs=1e-4
    )
    assert sum(token_counts) < 0.7 * (batch.lengths + 2).sum()


def test_only_sentences_within_the_margin_are_rescored(default_run):
    ranked = [candidates.Candidate("", "", 1, False, True, 0, s) for s in (9, 8, 7, 4, 1, 0.5)]
    assert choice.find_close_spans(ranked, 1.5) == [slice(0, 3), slice(4, 6)]
    assert choice.find_close_spans(ranked, 0.1) == [] and choice.find_close_spans(ranked, 3) == [
        slice(0, 6)
    ]
    model, pairs = uxrec.load(default_run), [(f"guest{n}", f"hotel{n % 36}") for n in range(50)]
    measured, texts = model.selector.rescore_margin, {}
    for model.selector.rescore_margin in 0, measured, np.inf:
        texts[model.selector.rescore_margin] = [
            answer.text for answer in model.explain_pairs(pairs)
        ]
    assert 0 < measured < np.inf and texts[0] != texts[measured] == texts[np.inf]


def test_a_second_thread_never_reads_partly_scored_candidates(default_run, monkeypatch):
    selector, pairs = uxrec.load(default_run).selector, [choice.Pair(0, i, 5.0) for i in range(9)]

    def select_reasons():
        return selector.select_reasons(pairs, 2, "trip")

    def interleave_request(keys):  # runs between a candidate's `baseline` and its `generic_score`
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(select_reasons).result() == expected
        return selector.compute_scores(keys)

    expected = select_reasons()
    assert all(expected)
    for candidate in (*selector.candidates.get_candidates(pair.item) for pair in pairs):
        candidate.baseline = candidate.generic_score = None
    monkeypatch.setattr(selector, "compute_scores", interleave_request)
    assert select_reasons() == expected


def test_training_scores_only_the_test_pairs_pools_and_the_rest_give_the_same_answers(default_run):
    saved, recomputed = (uxrec.load(default_run, "cpu", "fp32") for _ in range(2))
    expected = set()
    for line in map(json.loads, (default_run / "predictions.jsonl").read_text().splitlines()):
        pair = choice.Pair(0, saved.items[line["item"]], line["rating"])
        expected |= {*pool for pool in saved.selector.make_pools(pair, "") if len(pool) > 1}
    all_candidates = [*saved.selector.candidates.get_candidates(item) for item in range(36)]
    assert {c for c in all_candidates if c.generic_score is not None} == expected
    assert 0 < len(expected) < len(all_candidates)
    for candidate in (*recomputed.selector.candidates.get_candidates(item) for item in range(36)):
        candidate.baseline = candidate.generic_score = None
    pairs = [(f"guest{n}", f"hotel{n % 36}") for n in range(72)]
    assert recomputed.explain_pairs(pairs) == saved.explain_pairs(pairs)


def test_identical_user_vectors_give_a_zero_rescore_margin(default_run):
    model = uxrec.load(default_run, precision="fp32")  # bf16's rounding alone would give a margin
    model.model.users.weight[:] = model.model.users.weight[-1].clone()
    pairs = [choice.Pair(n % 50, n % 36, 5.0) for n in range(400)]
    assert model.selector.estimate_rescore_margin(pairs) < 1e-3
    assert model.selector.estimate_rescore_margin(pairs[:3]) == np.inf  # too few to estimate


def test_each_guest_is_quoted_a_sentence_about_their_own_kind_of_trip(default_run):
    model, trips = uxrec.load(default_run), ["family", "business", "romantic", "weekend"]
    answers = model.explain_pairs([(f"guest{u}", f"hotel{i}") for u in range(4) for i in range(36)])
    matches = [trips[int(a.user[5:])] in a.reasons[0].text for a in answers if a.reasons]
    assert len(matches) > 100 and np.mean(matches) > 0.5  # a quarter by chance


def test_the_default_trains_the_papers_class_and_generates_on_request(default_run):
    model, scores = uxrec.load(default_run), gpt2.read_json(default_run / "metrics.json")
    assert type(model.model) is uxrec.UXRec and scores["ppl"] < 4
    assert scores["fmr"] > 0.9 and scores["reasons"]["fmr"] > 0.8
    assert scores["rmse"] + 0.03 < scores["controls"]["mean + biases"]["rmse"]
    answer = model.explain("guest0", "hotel0", generate=True)
    assert re.fullmatch(r"the pool was \w+ on our family trip", answer.text)
    assert answer.generated and not answer.reasons and "written by the model" in str(answer)
    assert model.explain("guest0", "hotel0", "the gym", generate=True).text.startswith("the gym ")
    with raises(ValueError, match="generated"):
        model.explain("guest0", "hotel0", about="pool", generate=True)


def test_the_demos_grid_changes_its_trait_along_a_row_and_its_trip_down_a_column(default_run):
    rows = train.format_demo_grid(uxrec.load(default_run).predictor)[3:]
    for row, trip in zip(rows, ["family", "business", "romantic", "weekend"], strict=True):
        cells = re.findall(r"\d\.\d the (\w+) was \w+ on our (\w+)", row)
        assert cells == [(trait, trip) for trait in ("pool", "breakfast", "view")]


def test_word_vectors_are_near_their_tokens_and_do_not_change_the_rating(tiny_gpt2, tmp_path):
    runs = [make_run(tiny_gpt2, tmp_path, word_vectors=words) for words in (True, False)]
    for run in runs:
        run.set_up()
    pairs = torch.tensor(runs[0].dataset.users), torch.tensor(runs[0].dataset.items)
    assert torch.allclose(*(run.model.rate(*pairs) for run in runs), atol=1e-5)
    model, hotel = runs[0].model, runs[0].dataset.item_ids.index("hotel0")
    nearest = (model.lm.wte.weight[:, 6:] @ model.items.weight[hotel, 6:]).topk(3).indices
    assert " pool" in runs[0].checkpoint.tokenizer.decode(nearest.tolist())


def test_reviews_in_another_language_are_quoted_by_their_ratings(tiny_gpt2, tmp_path, monkeypatch):
    records = [r._replace(sentence=f"el {r.feature} vale {r.rating}") for r in data.demo()]
    monkeypatch.setattr(data, "demo", lambda: records)
    make_run(tiny_gpt2, tmp_path, max_steps=2).fit_and_score()
    answer = uxrec.load(tmp_path).explain("guest0", "hotel0")
    assert re.fullmatch(r'"el pool vale [345]"', answer.text)


def test_the_solved_vectors_zero_the_ridge_gradient():
    rng = np.random.default_rng(0)
    ids, x, y = rng.integers(4, size=50), rng.normal(size=(50, 3)), rng.normal(size=50)
    prior, ridges = np.array([1.0, 0, 0]), np.array([9.0, 2, 9])
    for n, vector in enumerate(factors.solve_ridge_regressions(ids, 5, x, y, prior, ridges)):
        rows = ids == n
        assert x[rows].T @ (y[rows] - x[rows] @ vector) == approx(
            ridges * (vector - prior), abs=1e-9
        )


def test_a_saved_candidate_has_the_documented_fields(default_run):
    """If this fails, runs of earlier formats need defaults or a migration."""
    texts = torch.load(default_run / "model.pt")["extras"]["sentences"]
    fields = " ".join(vars(candidates.parse_candidates(texts[0])[0]))
    assert (
        fields
        == "sentence feature polarity is_first_person has_common_feature baseline generic_score"
    )
