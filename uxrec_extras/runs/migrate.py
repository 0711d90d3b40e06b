"""Migrations of saved runs: format 2 is release 0.2.0's, and format 3 is 0.3.0's."""

import json
from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import uxrec
from uxrec_extras import features
from uxrec_extras.reasons import candidates

type Json = dict[str, Any]
# Format 2's settings for its default recipe, with the values that disabled them.
FORMAT_2_SETTINGS = dict(id_scale=1, mf_rank=0, profile=0, tone=False, mark_cuts=False)
FORMAT_2_SETTINGS |= dict(word_bonus=0, length_push=0, repeat_penalty=0)
FORMAT_2_READ_SETTINGS = ("columns", "encoding", "min_reviews")  # the fingerprint covers these
# The settings added after each format, with their values in the paper's recipe.
ADDED_IN_3 = dict(mf_rank=0, cues=False, sentences=0, freeze_embeddings=False)
ADDED_IN_4 = dict(word_vectors=False, cut_vocabulary=False)


def upgrade_checkpoint(saved: Json) -> Json:
    """Convert the contents of a model.pt or resume.pt of format 2 or 3 to format 4."""
    return upgrade_format_3(upgrade_format_2(saved) if saved["uxrec_format"] == 2 else saved)


def upgrade_format_3(saved: Json) -> Json:
    state = saved["state"] | {"dot_scale": torch.ones(())}
    if "about" not in saved:
        key = saved["identity"]
        if is_earlier_default_recipe(key):  # restart at step 0, from its weights
            saved |= {"progress": (0, saved["progress"][1], [], torch.zeros(3)), "optimizer": {}}
        return saved | {"state": state, "resume_key": key}
    metadata = json.loads(saved["about"]) | {"vocabulary": []}
    catalog = metadata["catalog"]
    catalog.setdefault("guests", [])
    profile = {"mentions": catalog.pop("mentions"), "blend": catalog.pop("blend", [])}
    if widths := catalog.pop("intervals", None):
        profile["intervals"] = [[widths["factor"] * w for w in widths["users"]], widths["items"]]
    extras: Json = {"profile": json.dumps(profile)}
    if "evidence" in metadata:  # each item's JSON text has its claims, and then its rated sentences
        ends, _, feature_words, _ = metadata["evidence"]
        counts = Counter(word for entries in profile["mentions"] for word in entries)  # of items
        blob, feature_words = (
            saved["evidence"].numpy(),
            candidates.make_feature_sets(set(feature_words), counts),
        )
        reviews = [json.loads(blob[a:b].tobytes())[1] for a, b in pairwise([0, *ends])]
        is_english = features.is_english(
            [sentence for entries in reviews for sentence, _ in entries]
        )
        scale = uxrec.Catalog(**catalog)
        extras["sentences"] = [
            candidates.extract_candidates(entries, feature_words, scale, is_english)
            for entries in reviews
        ]
    return {"about": json.dumps(metadata), "state": state, "extras": extras}


def upgrade_format_2(contents: Json) -> Json:
    """Its default recipe had more tables, which are folded into the user and item vectors."""
    metadata = json.loads(contents.get("about", "{}"))
    state, shift, scale = contents["state"], 0.0, 1.0
    mean = float(state.get("rating_mean", torch.inf))
    if "rating_mean" in state:
        profile = (metadata.get("extras") or contents["identity"])["profile"]
        state, shift, scale = fold_tables(state, profile)
    if metadata:
        catalog = metadata["catalog"]
        low, high = catalog["lowest"], catalog["highest"]
        catalog["liked"] = min(low + 0.625 * (high - low), max(mean, low))  # as format 3 set it
        catalog |= {"shift": shift, "scale": scale}
        return {"about": json.dumps(metadata), "state": state}
    return contents | {"state": state, "scale": [shift, scale], "source": ""}


def fold_tables(state: dict[str, Tensor], profile: float) -> tuple[dict[str, Tensor], float, float]:
    """Return format 2's default model as the paper's tensors, and the ratings' shift and scale."""
    tensors = {
        k: t for k, t in state.items() if k.startswith(("lm.", "weighting.", "users.", "items."))
    }
    factors = state["user_history.factors.weight"], state["item_history.factors.weight"]
    if not (K := factors[0].size(1)):  # its rating was Eq. 6 already
        return tensors, 0.0, 1.0
    # Its rating was mean + spread * (u . i + u[0] + i[1]) on the first K columns, which is
    # (u + [0, 1, 0...]) . (i + [1, 0, 0...]). The other columns must add nothing to that. So the
    # user's become 0, and the item's, with its mean word vector, are left to prompt GPT-2.
    users = torch.zeros_like(state["users.weight"])
    words = state["item_history.words"] / (state["item_history.reviews"][:, None] + 1)
    items = state["items.weight"] + profile * words
    users[:, :K], items[:, :K] = factors
    users[:, 1] += 1
    items[:, 0] += 1
    tensors |= {"users.weight": users, "items.weight": items}
    return tensors, float(state["rating_mean"]), float(state["rating_spread"])


def upgrade_scores(saved: Json) -> Json:
    """Convert a metrics.json of format 2 or 3."""
    return saved | {"resume_key": saved["identity"]}


def is_earlier_default_recipe(key: Json) -> bool:
    """Whether `key` is of an earlier default recipe, which trained on other text."""
    if FORMAT_2_SETTINGS.keys() <= key.keys():
        return any(key[name] != disabled for name, disabled in FORMAT_2_SETTINGS.items())
    return key.get("cues", False)


def upgrade_resume_key(saved_key: Json, current_key: Json) -> Json:
    """Convert `saved_key` to the current format, so that it can be compared with `current_key`."""
    key = dict(saved_key)
    if is_earlier_default_recipe(key):  # it continues under the current settings
        return current_key | {name: key[name] for name in ("data", "split", "model", "recipe")}
    if FORMAT_2_SETTINGS.keys() <= key.keys():
        removed = *FORMAT_2_SETTINGS, *FORMAT_2_READ_SETTINGS
        key = {name: value for name, value in key.items() if name not in removed} | ADDED_IN_3
    if "cues" in key:  # reviews now keep their final punctuation, so their fingerprint differs
        key = {name: key[name] for name in key if name not in ("cues", "reviews")} | ADDED_IN_4
        key |= {"reviews": current_key["reviews"]} if "reviews" in current_key else {}
    return key
