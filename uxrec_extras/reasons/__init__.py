"""Reasons: the filter for quotable review sentences, and the model's selection among them."""
