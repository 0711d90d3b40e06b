"""The ratings of many items for each of a batch of users. Shapes: B users, S items each."""

from functools import cached_property

import numpy as np
import torch

import uxrec

PROBE_PAIRS = 1024
PROBE_TOLERANCE = 1e-5  # as a fraction of the largest dot product


class BatchRater:
    """Computes Eq. 6 as one matrix product or, if `UXRec.rate` is edited, calls it on each pair."""

    def __init__(self, predictor: uxrec.Predictor) -> None:
        self.predictor = predictor

    def predict_ratings(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Map `users` (B,) and `items` (B, S) to ratings (B, S)."""
        if not self.is_dot_product:
            pairs = users.repeat(items.shape[1]), items.ravel()
            return self.predictor.predict_ratings(*pairs).reshape(items.shape)
        catalog, to_tensor = self.predictor.catalog, self.predictor.to_tensor
        is_used = np.zeros(len(catalog.items), bool)
        is_used[items] = True
        model, columns = self.predictor.model, (is_used.cumsum() - 1)[items]
        with torch.no_grad():
            item_vectors = model.items(to_tensor(np.flatnonzero(is_used)))
            products = model.dot_scale * (model.users(to_tensor(users)) @ item_vectors.T)
        outputs = np.take_along_axis(products.cpu().numpy(), columns, 1).astype(float)
        return np.clip(catalog.shift + catalog.scale * outputs, catalog.lowest, catalog.highest)

    @cached_property
    @torch.no_grad()
    def is_dot_product(self) -> bool:
        """Whether `model.rate` equals the dot product of the ID vectors, on random pairs."""
        model, catalog = self.predictor.model.eval(), self.predictor.catalog
        counts = [len(catalog.users)], [len(catalog.items)]
        indices = np.random.default_rng(0).integers(counts, size=(2, PROBE_PAIRS))
        users, items = map(self.predictor.to_tensor, indices)
        try:
            products = model.dot_scale * (model.users(users) * model.items(items)).sum(1)
        except AttributeError, RuntimeError:  # an edited model has other tables or widths
            return False
        error = (model.rate(users, items) - products).abs().max()
        return bool(error <= PROBE_TOLERANCE * products.abs().max())
